"""The measurements of `bench_gpu.py`, its GPU memory monitor, and its table."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from envs.support.text_table import format_table

OURS_STALENESS = {"ours": 0, "ours-carry-over": 1}
"""The `trainer.max_staleness` of each of our sides."""
TRL_SIDES = ("trl", "trl-tree")

_POLL_SECONDS, _RELEASE_TIMEOUT_SECONDS = 0.05, 20
_COLUMNS = {
    "step_seconds": ("step s", ".2f"),
    "sampling_seconds": ("sampling s", ".2f"),
    "learning_seconds": ("learning s", ".2f"),
    "sync_seconds": ("sync s", ".2f"),
    "sampled_tokens": ("sampled tokens", ".0f"),
    "share_of_matrix_rate": ("of matrix rate", ".0%"),
    "peak_gib": ("peak GiB", ".1f"),
    "speedup": ("step speedup", ".2f"),
    "learner_speedup": ("learner speedup", ".2f"),
}

type Row = dict[str, Any]
type Report = Callable[[Any], None]
"""Sends a result from a worker process to the main process."""


class Step(NamedTuple):
    step_seconds: float
    sampling_seconds: float
    learning_seconds: float
    sync_seconds: float
    sampled_tokens: float


class Setup(NamedTuple):
    hardware: str
    gpu_uuid: str | None
    dtype: str
    matrix_tflops: float
    flops_by_workload: dict[str, int]


@dataclass(frozen=True)
class Measurement:
    side: str
    workload: str
    steps: Sequence[Step]
    """The timed steps, without the warm-up."""
    interval: tuple[float, float]
    """The `time.monotonic()` at the start and at the end of `steps`."""
    configuration: str


def compute_durations(times: Sequence[float]) -> list[float]:
    return [end - start for start, end in pairwise(times)]


def compute_mean_step(steps: Sequence[Step]) -> Step:
    return Step(*map(fmean, zip(*steps, strict=True)))


class MemoryMonitor:
    """Polls NVML for the memory that all processes use on a GPU. Without a GPU or NVML it has no readings."""

    def __init__(self, gpu_uuid: str | None) -> None:
        self._readings: list[tuple[float, float]] = []
        if gpu_uuid:
            threading.Thread(target=self._poll_memory, args=(gpu_uuid,), daemon=True).start()

    def get_peak_gib(self, start_time: float, end_time: float) -> float | None:
        return max((gib for read_time, gib in self._readings if start_time <= read_time <= end_time), default=None)

    def wait_for_release(self) -> None:
        """Wait until exited processes have freed their memory. vLLM fails to start if free memory grows meanwhile."""
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        while self._readings and self._readings[-1][1] > self._readings[0][1] + 0.25 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _poll_memory(self, gpu_uuid: str) -> None:
        import pynvml  # type: ignore[import-not-found]  # vLLM installs it.

        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
            while True:
                self._readings.append((time.monotonic(), pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**30))
                time.sleep(_POLL_SECONDS)
        except pynvml.NVMLError as error:
            print(f"Peak memory is not measured, because NVML failed for {gpu_uuid}: {error}", file=sys.stderr)


def build_row(measurement: Measurement, setup: Setup, monitor: MemoryMonitor) -> Row:
    mean = compute_mean_step(measurement.steps)
    tflops = setup.flops_by_workload[measurement.workload] / mean.learning_seconds / 1e12
    return {
        "workload": measurement.workload,
        "side": measurement.side,
        **mean._asdict(),
        "share_of_matrix_rate": tflops / setup.matrix_tflops,
        "peak_gib": monitor.get_peak_gib(*measurement.interval),
        "seconds_by_step": [round(step.step_seconds, 3) for step in measurement.steps],
        "configuration": measurement.configuration,
    }


def add_speedups(rows: Sequence[Row]) -> list[Row]:
    """Return `rows`, each with its speedups over the fastest TRL step and TRL learner of its workload, if any."""

    def compute_speedup(row: Row, column: str) -> float | None:
        peers = (other for other in rows if other["workload"] == row["workload"] and other["side"] in TRL_SIDES)
        return min((peer[column] / row[column] for peer in peers), default=None)

    columns = {"speedup": "step_seconds", "learner_speedup": "learning_seconds"}
    return [row | {name: compute_speedup(row, column) for name, column in columns.items()} for row in rows]


def format_rows(rows: Sequence[Row]) -> str:
    cells = [
        [f"{row['workload']}: {row['side']}"]
        + ["-" if row[name] is None else format(row[name], spec) for name, (_, spec) in _COLUMNS.items()]
        for row in rows
    ]
    return format_table([["", *(title for title, _ in _COLUMNS.values())], *cells])
