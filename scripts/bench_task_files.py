"""Benchmark of loading a Parquet task file in verl's layout: CPU time and peak resident memory.

Each mode runs in a new process. `stream` discards the tasks, as `collect` does after spooling them, and `list` keeps
them, as `train` does. The output is one JSON line for each mode.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from envs.settings import EnvSettings

ROW_GROUP_SIZE = 10_000
PROMPT = (
    "A warehouse holds {} crates. A truck delivers 17 more each day, and no crate is removed. How many crates does the "
    "warehouse hold after 3 days? Reason step by step, and put the final answer in \\boxed{{}}."
)


def build_table(indices: range) -> pa.Table:
    return pa.Table.from_pylist(
        [
            {
                "data_source": "crates",
                "prompt": [{"role": "user", "content": PROMPT.format(index)}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(index + 51)},
                "extra_info": {"index": index, "split": "train"},
            }
            for index in indices
        ]
    )


def write_task_file(path: Path, row_count: int) -> None:
    with pq.ParquetWriter(path, build_table(range(1)).schema) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            writer.write_table(build_table(range(start, min(start + ROW_GROUP_SIZE, row_count))))


def measure_loading(path: Path, mode: str) -> dict[str, float | str]:
    settings, start_time = EnvSettings(tasks=[path]), time.process_time()
    row_count = len(settings.load_tasks()) if mode == "list" else sum(1 for _ in settings.spec.stream_tasks())
    cpu_seconds = time.process_time() - start_time
    return {
        "mode": mode,
        "rows": row_count,
        "cpu_seconds": round(cpu_seconds, 1),
        "rows_per_second": round(row_count / cpu_seconds),
        "peak_memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    row_count = parser.parse_args().rows
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, context.Pool(1, maxtasksperchild=1) as pool:
        pool.apply(write_task_file, (path := Path(directory, "tasks.parquet"), row_count))
        for mode in ("stream", "list"):
            print(json.dumps(pool.apply(measure_loading, (path, mode))), flush=True)


if __name__ == "__main__":
    main()
