"""A pool of subprocesses that run `math_worker.py`, started on first use.

A thread cannot be interrupted in SymPy or in big-integer arithmetic, so only a process can have hard limits.
"""

import atexit
import functools
import json
import os
import queue
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from envs.errors import RolloutError

MAX_PROCESS_COUNT = 4
CPU_TIMEOUT_SECONDS = 2.0
"""The limit for one answer. It is CPU time, so that a score does not depend on the machine's load."""
MEMORY_LIMIT_BYTES = 512 * 2**20


class MathPool:
    def __init__(self, cpu_timeout: float = CPU_TIMEOUT_SECONDS, memory_limit: int = MEMORY_LIMIT_BYTES) -> None:
        self._command = [sys.executable, "-P", "-m", "envs.rewards.math_worker", str(cpu_timeout), str(memory_limit)]
        self._threads = ThreadPoolExecutor(MAX_PROCESS_COUNT, thread_name_prefix="math-grader")
        self._idle_processes: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()

    def submit_comparison(self, gold: str, answer: str) -> Future[bool]:
        """Return whether the formulas `gold` and `answer` are equivalent. The result is False if a limit is reached."""
        return self._threads.submit(self._compare_formulas, gold, answer)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle_processes.empty():
            process = self._idle_processes.get()
            process.kill()
            process.communicate()

    def _compare_formulas(self, gold: str, answer: str) -> bool:
        # Every idle process may have been killed from outside, so the last attempt always starts a new one.
        for _ in range(MAX_PROCESS_COUNT + 1):
            process = self._acquire_process()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
                process.stdin.flush()
            if response := process.stdout.readline():
                self._idle_processes.put(process)
                return bool(json.loads(response))
            process.communicate()
            if process.returncode == -signal.SIGPROF:
                return False
        raise RolloutError(f"the math grader's process exited with status {process.returncode} on {answer!r:.60}")

    def _acquire_process(self) -> subprocess.Popen[bytes]:
        with suppress(queue.Empty):
            return self._idle_processes.get_nowait()
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the parent. The process exits when its stdin closes.
        )


def submit_comparison(gold: str, answer: str) -> Future[bool]:
    """Submit `gold` and `answer` to this process's pool."""
    return _get_pool(os.getpid()).submit_comparison(gold, answer)


@functools.cache
def _get_pool(pid: int) -> MathPool:
    """Return the pool of the process `pid`. A forked child cannot use its parent's threads and pipes."""
    pool = MathPool()
    atexit.register(lambda: pool.close() if os.getpid() == pid else None)
    return pool
