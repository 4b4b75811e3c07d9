"""The subprocess of `math_pool.py`. It reads `[gold, answer]` lines, and writes `true` or `false` for each."""

import json
import resource
import signal
import sys

from envs.rewards.math_equivalence import are_formulas_equivalent


def serve_comparisons(cpu_timeout: float, memory_limit: int) -> None:
    """Serve until stdin closes. The kernel kills the process after `cpu_timeout` seconds on one request."""
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    for signal_number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_timeout)
        try:
            is_equivalent = are_formulas_equivalent(*json.loads(line))
        except Exception:  # A syntax error, MemoryError, or any of the many types that SymPy raises.
            is_equivalent = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(is_equivalent), flush=True)


if __name__ == "__main__":
    serve_comparisons(float(sys.argv[1]), int(sys.argv[2]))
