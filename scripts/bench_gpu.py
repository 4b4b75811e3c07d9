"""Time a full GRPO step on one GPU, in this trainer and in TRL, on a randomly initialized model, with no download.

Workloads, with distinct prompts of 215 tokens and random rewards:
  short            32 groups of 8 replies of 32 tokens
  long             16 groups of 16 replies of 512 tokens
  uneven           32 groups of 8 episodes of 3 attempts, with log-normal lengths (median 64, at most 512)
Sides, all with float32 weights and AdamW state, and bfloat16 compute:
  ours             on-policy
  ours-carry-over  trainer.max_staleness 1
  trl              GRPOTrainer with colocated vLLM
  trl-tree         the learner of AsyncGRPOTrainer, plus the sampling and sync of `trl`, which it therefore runs too

Times are means after the warm-up, and speedups are over the faster TRL side. The last line of output is JSON, and logs
go to stderr. The exit status is 1 if a side fails. With `--size tiny`, the workloads are small enough for a CPU.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench_gpu_report import OURS_STALENESS, TRL_SIDES, MemoryMonitor, Row, add_speedups, build_row, format_rows
from bench_gpu_workloads import WORKLOADS
from bench_options import SIZES, Options, parse_positive_int

SIDES_BY_WORKER = {"ours": tuple(OURS_STALENESS), "trl": TRL_SIDES}
_EXIT_TIMEOUT_SECONDS = 5


def run_worker_process(name: str, options: Options, connection: Connection) -> None:
    """Import the worker `name`, wait for the start message, and send its results followed by None."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    worker = importlib.import_module(f"bench_gpu_{name}")
    import torch

    connection.recv()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    worker.run_worker(options, connection.send)
    connection.send(None)


class Worker:
    """A process that imports its modules at once, and uses the GPU only during `stream_results`."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._timeout = name, options.timeout
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=run_worker_process, args=(name, options, child_connection))
        self._process.start()
        child_connection.close()

    def stream_results(self) -> Iterator[Any]:
        """Yield the worker's results until it finishes, fails or times out, and then end its process."""
        start_time = time.monotonic()
        try:
            self._connection.send("start")
            while self._connection.poll(max(0, start_time + self._timeout - time.monotonic())):
                if (result := self._connection.recv()) is None:
                    outcome = "finished"
                    break
                yield result
            else:
                outcome = "FAILED: it exceeded --timeout"
        except (EOFError, ConnectionError):
            outcome = "FAILED: see its error on stderr"
        self._process.join(_EXIT_TIMEOUT_SECONDS)
        self.close()
        print(f"After {time.monotonic() - start_time:.0f} s, the {self._name} worker {outcome}", flush=True)

    def close(self) -> None:
        self._process.kill()  # A private Ray instance ends with its driver.
        self._process.join()


def parse_options() -> Options:
    sides, workloads = [*OURS_STALENESS, *TRL_SIDES], [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="1.5b")
    parser.add_argument("--sides", choices=sides, nargs="+", default=sides)
    parser.add_argument("--workloads", choices=workloads, nargs="+", default=workloads)
    parser.add_argument("--lora-rank", type=parse_positive_int, help="only for our sides")
    parser.add_argument("--steps", type=parse_positive_int, default=2, help="the number of timed steps")
    parser.add_argument("--warmup-steps", type=parse_positive_int, default=1)
    parser.add_argument(
        "--trl-micro-batch-tokens", type=parse_positive_int, default=12288, help="halved after an out-of-memory error"
    )
    parser.add_argument("--no-liger", dest="liger", action="store_false", help="by default TRL uses Liger if installed")
    parser.add_argument("--timeout", type=parse_positive_int, default=900, help="in seconds, for ours and for TRL each")
    options = parser.parse_args()
    if options.steps % 2 and "ours-carry-over" in options.sides:
        parser.error(f"--steps must be even, as long and short steps alternate with carry-over, got {options.steps}")
    if options.lora_rank and set(options.sides) & set(TRL_SIDES):
        parser.error(f"--lora-rank needs --sides from {list(OURS_STALENESS)}, got {options.sides}")
    return options


def main() -> None:
    options = parse_options()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["RAY_ADDRESS"] = "local"  # A running cluster could have other GPUs.
    rows: list[Row] = []
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        worker_options = Options(**vars(options), directory=directory, model=directory / "model")
        names = ["setup", *(name for name, sides in SIDES_BY_WORKER.items() if set(sides) & set(options.sides))]
        setup_worker, *workers = (stack.enter_context(closing(Worker(name, worker_options))) for name in names)
        if not (setups := list(setup_worker.stream_results())):
            sys.exit(1)
        [setup] = setups
        print(json.dumps(setup._asdict()), flush=True)
        monitor = MemoryMonitor(setup.gpu_uuid)
        for worker in workers:
            monitor.wait_for_release()
            for measurement in worker.stream_results():
                rows.append(build_row(measurement, setup, monitor))
                print(json.dumps(rows[-1]), flush=True)
    rows = add_speedups(sorted(rows, key=lambda row: options.workloads.index(row["workload"])))
    measured = {f"{row['workload']}: {row['side']}" for row in rows}
    failed = sorted({f"{workload}: {side}" for workload in options.workloads for side in options.sides} - measured)
    print(format_rows(rows))
    print(json.dumps({"setup": vars(options) | setup._asdict(), "results": rows, "failed": failed}))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
