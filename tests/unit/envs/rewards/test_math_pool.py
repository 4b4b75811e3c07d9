import asyncio
import sys
from contextlib import closing

import psutil
import pytest
from processes import filter_running_processes, run_process, start_process, wait_until

from envs.errors import RolloutError
from envs.messages import Message
from envs.quant_desk import QuantDesk
from envs.rewards import exact_grader
from envs.rewards.math_pool import MathPool
from envs.tasks import Task

# Big-integer arithmetic that takes minutes, and that neither a thread nor a signal handler can interrupt.
SLOW_FORMULA = r"\binom{10^{9}}{10^{8}}"


def list_child_processes():
    return set(filter_running_processes(psutil.Process().children()))


def test_slow_answer_times_out_without_blocking_other_episodes(monkeypatch):
    async def run_episode(answer):
        environment = QuantDesk(Task(task_id="t", prompt="p", gold=r"\sqrt8"), reply="text")
        return (await environment.step(Message("assistant", rf"\boxed{{{answer}}}"))).reward

    async def run_episodes():
        slow_episode = asyncio.create_task(run_episode(SLOW_FORMULA))
        await asyncio.sleep(0)
        assert not slow_episode.done()
        return await run_episode(r"2\sqrt2"), await slow_episode

    existing_processes = list_child_processes()
    with closing(MathPool(cpu_timeout=0.3)) as pool:
        monkeypatch.setattr(exact_grader, "submit_comparison", pool.submit_comparison)
        assert asyncio.run(asyncio.to_thread(asyncio.run, run_episodes())) == (1, 0)
        assert len(list_child_processes() - existing_processes) <= 1
    assert list_child_processes() <= existing_processes


def test_memory_is_limited_and_a_killed_process_is_replaced():
    existing_processes = list_child_processes()
    with closing(MathPool(cpu_timeout=600, memory_limit=200 * 2**20)) as pool:
        assert not pool.submit_comparison("1", "(2x)^{10^{10}}").result()
        [process] = list_child_processes() - existing_processes
        assert process.rlimit(psutil.RLIMIT_AS) == (200 * 2**20,) * 2
        process.kill()
        assert pool.submit_comparison("x+x", "2x").result()


def test_process_that_cannot_start_is_an_error_and_not_a_score(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with closing(MathPool()) as pool, pytest.raises(RolloutError, match="exited with status 1"):
        pool.submit_comparison("x+x", "2x").result()


def test_process_exits_when_its_parent_is_killed():
    script = (
        "import sys, time; from envs.rewards.graders import make_grader;"
        "print(make_grader(None, 'x+x')('2x'), file=sys.stderr); time.sleep(600)"
    )
    with start_process(sys.executable, "-c", script) as parent:
        assert parent.stderr.readline() == "1.0\n"
        [child] = psutil.Process(parent.pid).children()
    wait_until(lambda: not filter_running_processes([child]))


def test_loading_golds_and_grading_numbers_does_not_use_sympy():
    script = r"""
import sys, psutil
from envs.quant_desk import prepare_task, score_completion
from envs.tasks import Task
tasks = [prepare_task(Task(task_id="t", prompt="p", gold=gold)) for gold in ("1,250", r"\sqrt{x}", "(1, 2]")]
print([score_completion(tasks[0], f"Answer: {answer}", "text") for answer in ("$1250 a day", "9", r"\frac{2500}{2}")])
print("sympy" in sys.modules, psutil.Process().children())
"""
    assert run_process(sys.executable, "-c", script).stdout == "[1.0, 0.0, 1.0]\nFalse []\n"
