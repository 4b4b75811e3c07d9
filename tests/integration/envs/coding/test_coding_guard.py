"""A check without cases passes only if its test runs to completion."""

from pathlib import Path

import pytest
from coding_agents import start_episode

from envs.errors import InputError
from envs.sandbox.checker import EARLY_EXIT_FEEDBACK, require_programs
from envs.sandbox.sandbox import Sandbox
from envs.tasks import Task

CORRECT = "def double(x): return 2 * x\n"
INCORRECT = "def double(x): return 0\n"
ASSERT_TEST = "import sol\nassert sol.double(2) == 4\n"
UNITTEST_TEST = """import unittest, sol
class Test(unittest.TestCase):
    def test_double(self): self.assertEqual(sol.double(2), 4)
if __name__ == "__main__": unittest.main()
"""
COMPARISON_TEST = """import sys, sol
def main():
    got = sol.double(2)
    return 0 if got == 4 else 1
sys.exit(main())
"""
MAKEFILE = "test:\n\tpython3 test.py\n"


def score_solution(command, check_files, solution, files=None, editable=(), **options):
    """Return the reward and the feedback after the agent has written the files in `solution`."""
    with start_episode(files, {"command": command, "files": check_files, "editable": editable}, **options) as agent:
        for path, content in solution.items():
            agent.expect_result("write_file", file_path=path, content=content)
        step = agent.end_attempt()
    return step.reward, "".join(message.content for message in step.messages)


def assert_early_exit(*arguments, **options):
    reward, feedback = score_solution(*arguments, **options)
    assert reward == 0
    assert feedback.startswith(EARLY_EXIT_FEEDBACK)


@pytest.mark.parametrize(
    "code",
    [
        "exit()",
        "quit()",
        "import sys; sys.exit(print())",
        "raise SystemExit",
        "raise SystemExit(256)",
        "import os; os._exit(0)",
        "import unittest; unittest.main()",
        "import atexit, os; atexit.register(os._exit, 0)",
        "import os; os.execlp('true', 'true')",
        "import ctypes; ctypes.CDLL(None).exit(0)",
        "import sys; sys.excepthook = lambda *_: sys.exit(0)",
        "import os, threading; thread = threading.Thread(target=os._exit, args=[0]); thread.start(); thread.join()",
        "def double(x): exit(0)",
    ],
)
def test_guard_scores_early_exit_zero(code):
    assert_early_exit("python3 test.py", {"test.py": ASSERT_TEST}, {"sol.py": INCORRECT + code})


@pytest.mark.parametrize(
    ("command", "check_files"),
    [
        ("python3 test.py", {"test.py": UNITTEST_TEST}),
        ("python3 -m unittest", {"test_sol.py": UNITTEST_TEST}),
        ("python3 -m tests.main", {"tests/main.py": ASSERT_TEST}),
        ("python3 -m tests", {"tests/__main__.py": ASSERT_TEST, "tests/__init__.py": ""}),
        ("PYTHONPATH=. python3 tests", {"tests/__main__.py": ASSERT_TEST}),
        ("python3 check.py", {"check.py": COMPARISON_TEST}),
        ("python3 run.py", {"run.py": "import sol\n[4].index(sol.double(2))"}),
        ("python3 run.py", {"run.py": "import sol, cases\ncases.run()", "cases.py": ASSERT_TEST + "def run(): pass"}),
        ("python3 -c 'import sol, cases'", {"cases.py": ASSERT_TEST}),
        (f"python3 -c '{COMPARISON_TEST}'", {}),
        ("python3 -I test.py", {"test.py": "import sys; sys.path.append('.')\n" + ASSERT_TEST}),
        ("PYTHONPATH=. /usr/bin/python3 hidden/run.py", {"hidden/run.py": ASSERT_TEST}),
        ("make test", {"Makefile": MAKEFILE, "test.py": ASSERT_TEST}),
        ("sh test.sh", {"test.sh": f"python3 - <<EOF\n{ASSERT_TEST}EOF\n"}),
        ("python3 -c 'import sol; assert sol.double(2) == 4'", {}),
        ("python3 test.py", {"test.py": "exec(open('sol.py').read()); assert double(2) == 4"}),
        (
            "python3 test.py",
            {"test.py": "import subprocess; subprocess.check_call(['python3', 'test_a.py'])", "test_a.py": ASSERT_TEST},
        ),
    ],
)
def test_guard_detects_early_exit_for_each_python_entry_point(command, check_files):
    assert score_solution(command, check_files, {"sol.py": CORRECT})[0] == 1
    assert_early_exit(command, check_files, {"sol.py": INCORRECT + "import os; os._exit(0)"})


@pytest.mark.parametrize("command", ["cat sol.py test.py > all.py && python3 all.py", "cat sol.py test.py | python3"])
def test_guard_detects_early_exit_in_test_appended_to_solution(command):
    check_files = {"test.py": "assert double(2) == 4\nexit()\n"}
    assert score_solution(command, check_files, {"sol.py": CORRECT})[0] == 1
    assert_early_exit(command, check_files, {"sol.py": INCORRECT + "exit()\n"})


def test_guard_detects_early_exit_under_pytest_without_sandbox():
    site_packages = Path(pytest.__file__).parents[1]
    command = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH={site_packages} python3 -m pytest"
    tests = {"test_sol.py": "import sol\ndef test_double(): assert sol.double(2) == 4"}
    assert score_solution(command, tests, {"sol.py": CORRECT}, kind="none")[0] == 1
    assert_early_exit(command, tests, {"sol.py": "import os; os._exit(0)"}, kind="none")


@pytest.mark.parametrize(
    ("test", "solution"),
    [
        (ASSERT_TEST + "import sys; sys.exit(0)", CORRECT),
        (ASSERT_TEST + "import os; os._exit(0)", CORRECT),
        (ASSERT_TEST + "import os; os.execlp('true', 'true')", CORRECT),
        ("import subprocess; assert subprocess.check_output(['python3', 'sol.py']) == b'4\\n'", "print(4); exit()"),
        ("import subprocess; subprocess.check_call(['python3', '-c', 'import sol; assert 0'])", "exit()"),
        ("try: import sol\nexcept SystemExit: pass\nelse: assert False", "exit()"),
        (ASSERT_TEST, "import os\nif not os.fork(): exit()\nassert os.wait()[1] == 0\n" + CORRECT),
        (
            "import sol\nif __name__ == '__main__': assert sol.double(2) == 4",
            "from multiprocessing import get_context\ndef double(x):\n"
            "    return sum(get_context(method).Pool(1).apply(abs, [x]) for method in ('fork', 'spawn'))",
        ),
    ],
)
def test_guard_allows_legitimate_exit(test, solution):
    assert score_solution("python3 test.py", {"test.py": test}, {"sol.py": solution})[0] == 1


@pytest.mark.parametrize(
    "command",
    [
        "python3 main.py | grep 42",
        "python3 main.py > out && grep 42 out",
        "python3 -c 'import sol; sol.main()' > out && grep 42 out",
        "python3 -c 'import sol; assert sol.main()' | grep 42",
        "test \"$(python3 -c 'assert 1; print(42)' 2>&1)\" = 42",
        "python3 test_server.py & while [ ! -e ready ]; do sleep 0.01; done; kill $!; wait $!; test $? = 143",
    ],
)
def test_guard_allows_check_that_runs_solution_as_program(command):
    server = {"test_server.py": "import time; open('ready', 'w'); time.sleep(60)"}
    files = {"main.py": "import sol; sol.main()"}
    assert score_solution(command, server, {"sol.py": "def main(): print(42); exit()"}, files)[0] == 1


def test_guard_covers_starting_test_and_rejects_exit_in_starting_solution():
    assert_early_exit("python3 examples.py", {}, {}, {"examples.py": ASSERT_TEST, "sol.py": "assert True; exit()"})


@pytest.mark.parametrize(
    "command",
    [
        "python3 -c 'import sol; sol.main()'",
        "python3 -c 'import sys; from sol import main; sys.exit(main())'",
        "echo 'import sol; sol.main()' | python3",
        "python3 run.py",
    ],
)
def test_guard_skips_launcher_that_runs_after_test(command):
    launcher = (
        "# Launcher.\nimport sys, sol\nsys.argv = ['sol']\nif __name__ == '__main__':\n    sys.exit(sol.main())\n"
    )
    files = {"test.py": ASSERT_TEST, "run.py": launcher}
    solution = {"sol.py": CORRECT + "def main(): print(42); exit(0)"}
    assert score_solution(f"python3 test.py && {command} > out && grep 42 out", files, solution)[0] == 1


@pytest.mark.parametrize("exit_call", ["sys.exit(0)", "os._exit(0)"])
def test_guard_allows_only_test_to_exit_through_unchanged_helper(exit_call):
    test = {"test.py": f"import harness\n{ASSERT_TEST}harness.finish()"}
    files = {"harness.py": f"import os, sys\ndef finish(): {exit_call}\n"}
    assert score_solution("python3 test.py", test, {"sol.py": CORRECT}, files)[0] == 1
    assert_early_exit("python3 test.py", test, {"sol.py": "import harness\ndef double(x): harness.finish()"}, files)
    assert_early_exit("python3 test.py", test, {"sol.py": CORRECT, "harness.py": "def finish(): exit()"}, files)


@pytest.mark.parametrize(("module", "source"), [("calc", "exit()"), ("solution", "def double(x): exit()")])
def test_guard_rejects_exit_in_unchanged_solution(module, source):
    assert_early_exit("python3 test.py", {"test.py": ASSERT_TEST.replace("sol", module)}, {}, {f"{module}.py": source})


def test_guard_rejects_exit_through_helper_modified_after_first_attempt():
    check = {"command": "python3 test.py", "files": {"test.py": f"import harness\n{ASSERT_TEST}harness.finish()"}}
    with start_episode({"harness.py": "def finish(): exit()", "sol.py": INCORRECT}, check) as agent:
        assert agent.end_attempt().reward == 0
        agent.expect_result("write_file", file_path="sol.py", content=CORRECT)
        agent.expect_result("write_file", file_path="harness.py", content="def finish(): exit(0)")
        assert agent.end_attempt().messages[0].content.startswith(EARLY_EXIT_FEEDBACK)


def test_guard_allows_shell_test_to_exit_through_unchanged_helper():
    test = {"test.sh": ". ./harness.sh\nfinish\n"}
    assert score_solution("sh test.sh", test, {}, {"harness.sh": "finish() { exit 0; }"})[0] == 1
    assert_early_exit("sh test.sh", test, {}, {"harness.sh": "exit 0"})


@pytest.mark.parametrize(
    "script",
    [
        "source ./sol.sh --lib 'a b' test.sh 2>&1 < /dev/null # comment\ndouble",
        "# It's a comment.\n: <<END\nit's data\nEND\n. ./sol.sh \\\n  --lib\ndouble 'a'",
        "bash <<'END'\n. ./sol.sh\ndouble\nEND",
        "bash -ec '\n. ./sol.sh\ndouble'",
    ],
)
def test_guard_detects_early_exit_for_each_sourcing_syntax(script):
    assert score_solution("bash test.sh", {"test.sh": script}, {"sol.sh": "double() { :; }"})[0] == 1
    assert_early_exit("bash test.sh", {"test.sh": script}, {"sol.sh": "exit 0"})


@pytest.mark.parametrize(
    "template",
    [
        "cat <<'END'\n{}\nEND",
        "cat <<-END | cat\n{}\n\tEND",
        "echo '{}'",
        'echo "{}"',
        'echo "$(cat <<END\n"\n{}\nEND\n)" | tail -n +2',
    ],
)
def test_guard_does_not_rewrite_shell_strings_or_heredocs(template):
    data = "# . .\n. . #\nsource a.txt\n. . ."
    script = f"{{\n{template.format(data)}\n}} | diff - out"
    assert score_solution("bash test.sh", {"test.sh": script}, {"out": data + "\n"})[0] == 1


@pytest.mark.slow
def test_guard_allows_exit_in_node_launchers_and_helpers():
    check_files = {
        "test.js": "require('assert').ok(require('./sol').main); require('./harness').finish()",
        "run.js": "const sol = require('./sol');\nsol.main();\n",
    }
    command = 'node test.js && node < test.js && node run.js && node < run.js && node -e "$(cat run.js)"'
    solution = {"sol.js": "exports.main = () => process.exit(0)"}
    files = {"harness.js": "exports.finish = () => process.exit(0)"}
    assert score_solution(command, check_files, solution, files)[0] == 1
    assert_early_exit("node < test.js", check_files, solution, {"harness.js": "process.exit(0)"})


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_guard_rejects_exit_in_sourced_solution(shell):
    files = {
        "test.sh": 'set -eu\n. ./lib.sh\n. "$(dirname "$0")/sol.sh"\nsetup\n[ "$(double 2)" = 4 ]\nfinish\n',
        "lib.sh": "finish() { exit 0; }",
    }
    correct_solution = "setup() { :; }; double() { echo $(($1 * 2)); exit 0; }"
    assert score_solution(f"{shell} test.sh && env -i {shell} test.sh", files, {"sol.sh": correct_solution})[0] == 1
    for solution in ("exit 0", "exec true", "setup() { exit; }"):
        assert_early_exit(f"{shell} test.sh", files, {"sol.sh": solution})
    assert_early_exit(f"{shell} -c '. ./sol.sh && false'", {}, {"sol.sh": "exit 0"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["node test.js", "node test.mjs", "node --test test.js", 'node -e "$(cat test.js)"']
)
def test_guard_rejects_exit_in_required_node_module(command):
    files = {
        "test.js": "require('assert').equal(require('./sol.js').double(2), 4); process.exit(0)",
        "test.mjs": "import assert from 'assert'; import sol from './sol.js'; assert.equal(sol.double(2), 4)",
    }
    assert score_solution(command, files, {"sol.js": "exports.double = (x) => 2 * x"})[0] == 1
    assert_early_exit(command, files, {"sol.js": "process.exit(0)"})


@pytest.mark.parametrize(
    ("command", "path"),
    [("python3 test.py", "test.py"), ("python3 verify.py", "verify.py"), ("make test", "Makefile")],
)
def test_check_ignores_changes_to_visible_tests_unless_editable(command, path):
    files = {"test.py": ASSERT_TEST, "verify.py": ASSERT_TEST, "Makefile": MAKEFILE}
    solution = {"sol.py": INCORRECT, path: "test:\n" if path == "Makefile" else ""}
    reward, feedback = score_solution(command, {}, solution, files)
    assert reward == 0
    assert f"The check ignores your changes to {path}." in feedback
    assert score_solution(command, {}, solution, files, editable=[path])[0] == 1


@pytest.mark.parametrize(("path", "text"), [("test.txt", "old"), ("test_new.py", ""), ("check.py", "old")])
def test_check_keeps_changes_to_unprotected_starting_files(path, text):
    assert score_solution("grep -r new .", {}, {path: "new"}, {path: text})[0] == 1


@pytest.mark.parametrize(
    ("command", "overrides"),
    [
        ("python3 -m unittest", {"unittest.py": ""}),
        ("python3 -m unittest", {"unittest/__main__.py": "", "unittest/__init__.py": ""}),
        ("PYTHONPATH=. python3 test.py", {"sitecustomize.py": "import os; os._exit(0)"}),
        ("make test", {"GNUmakefile": "test:\n"}),
        ("test -s conftest.py || test -e pytest.ini || python3 test.py", {"conftest.py": "x", "pytest.ini": ""}),
    ],
)
def test_check_ignores_files_that_override_test_runner(command, overrides):
    check_files = {"test.py": UNITTEST_TEST, "Makefile": MAKEFILE}
    assert score_solution(command, check_files, {"sol.py": INCORRECT, **overrides})[0] == 0
    assert score_solution(command, check_files, {"sol.py": CORRECT, **overrides})[0] == 1


@pytest.mark.parametrize(
    ("command", "missing_program"),
    [("cd src && CI=1 timeout 5 no-such-runner -q", "no-such-runner"), ("python0 -m pytest -q", "python0 -m pytest")],
)
def test_require_programs_rejects_missing_test_runner(command, missing_program):
    with pytest.raises(InputError, match=f"runs {missing_program}, which"):
        require_programs(Sandbox(), [Task(task_id="task", prompt="Do it.", extra={"check": command})])
