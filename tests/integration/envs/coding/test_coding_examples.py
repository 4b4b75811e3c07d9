import json

import pytest
from coding_agents import start_episode
from repository import ROOT

from envs.coding.tool_registry import ToolRegistry

EXAMPLES = ROOT / "examples"
TASKS = {task["task_id"]: task for task in map(json.loads, (EXAMPLES / "coding.jsonl").read_text().splitlines())}

SOLUTIONS = {
    "sum-integers": ("main.py", "print(sum(map(int, open(0).read().split())))"),
    "reverse-words": ("main.py", "for line in open(0): print(*line.split()[::-1])"),
    "fix-median": ("main.py", "import statistics\nprint(f'{statistics.median(map(float, input().split())):.1f}')"),
    "run-length": (
        "main.py",
        "from itertools import groupby\n"
        "for line in open(0): print(''.join(f'{len(list(run))}{c}' for c, run in groupby(line[:-1])))",
    ),
    "balanced-brackets": (
        "main.py",
        "for line in open(0):\n"
        "    rest = ''.join(c for c in line if c in '()[]{}')\n"
        "    for _ in line: rest = rest.replace('()', '').replace('[]', '').replace('{}', '')\n"
        "    print('no' if rest else 'yes')",
    ),
    "top-words": (
        "main.py",
        "import collections, re\n"
        "words = sorted(re.findall('[a-z]+', open(0).read().lower()))\n"
        "for pair in collections.Counter(words).most_common(3): print(*pair)",
    ),
    "csv-totals": (
        "main.py",
        "import collections, csv\n"
        "totals = collections.Counter()\n"
        "for row in csv.DictReader(open(0)): totals[row['customer']] += float(row['amount'])\n"
        "for name in sorted(totals): print(f'{name}: {totals[name]:.2f}')",
    ),
    "merge-intervals": (
        "main.py",
        "merged = []\n"
        "for start, end in sorted(tuple(map(int, line.split())) for line in open(0)):\n"
        "    if merged and start <= merged[-1][1]: merged[-1][1] = max(merged[-1][1], end)\n"
        "    else: merged.append([start, end])\n"
        "for pair in merged: print(*pair)",
    ),
    "fix-leap-years": ("dates/rules.py", "from calendar import isleap as is_leap"),
    "roman-numerals": (
        "roman.py",
        "def to_roman(number):\n"
        "    text = 'I' * number\n"
        "    for rule in 'IIIII=V VV=X XXXXX=L LL=C CCCCC=D DD=M DCCCC=CM CCCC=CD LXXXX=XC XXXX=XL VIIII=IX IIII=IV'"
        ".split():\n"
        "        text = text.replace(*rule.split('='))\n"
        "    return text",
    ),
    "count-errors": ("count.sh", """awk '$2 == "ERROR" {n[$3]++} END {for (s in n) print s, n[s]}' "$1" | sort"""),
    "build-order": (
        "main.py",
        "needs = {line.split(':')[0]: set(line.split(':')[1].split()) for line in open(0)}\n"
        "left, order = set(needs).union(*needs.values()), []\n"
        "while ready := [name for name in left if not needs.get(name, set()) & left]:\n"
        "    order.append(min(ready))\n"
        "    left.remove(min(ready))\n"
        "print('cycle' if left else ' '.join(order))",
    ),
}


def test_example_file_has_twelve_tasks():
    assert len(TASKS) == 12


@pytest.mark.parametrize("task_id", TASKS)
def test_example_task_rewards_only_correct_solution(task_id):
    path, solution = SOLUTIONS[task_id]
    with start_episode(TASKS[task_id].get("files"), TASKS[task_id]["check"]) as agent:
        assert agent.end_attempt().reward == 0
        agent.expect_result(
            "write_file", file_path=path, content="exit 0" if path.endswith(".sh") else "import os; os._exit(0)"
        )
        early_exit = agent.end_attempt()
        assert early_exit.episode_reward == 0
        assert "printed a wrong output" in early_exit.messages[0].content
        agent.expect_result("write_file", file_path=path, content=solution)
        assert agent.end_attempt().reward == 1


def test_example_tool_returns_inclusive_day_count():
    with start_episode(tool_registry=ToolRegistry([f"{EXAMPLES}/tools.py:days_between"])) as agent:
        assert agent.expect_result("days_between", start="2024-02-01", end="2024-03-01", inclusive=True) == "30"
