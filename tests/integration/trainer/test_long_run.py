import ctypes
import gc
import os
import re
import time

import psutil
import pytest
import ray
from processes import filter_running_processes, list_descendants, list_named_actors
from ray._private.internal_api import memory_summary
from run_assertions import make_training_options

from trainer.loop import train
from trainer.settings import TrainSettings


def release_free_memory():
    """Collect garbage and return free heap pages to the kernel, in the driver and in each actor."""

    def trim_heap(_):  # Nested, so that it is pickled by value: the actors cannot import this module.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    ray.get([actor.__ray_call__.remote(trim_heap) for actor in list_named_actors("")])
    trim_heap(None)


def measure_private_bytes():
    """Return the RSS of each process without shared memory: object store pages enter the RSS on first access."""
    processes = filter_running_processes([psutil.Process(), *list_descendants(os.getpid())])
    return {
        f"{process.name()} {process.pid}": (memory := process.memory_info()).rss - memory.shared
        for process in processes
    }


@pytest.mark.parametrize(
    "steps", [pytest.param(200, marks=pytest.mark.slow), pytest.param(1000, marks=pytest.mark.long)]
)
def test_memory_and_object_count_stay_bounded_in_long_run(steps, no_cluster, tiny_model, tiny_tasks, tmp_path):
    untrimmed_totals, sizes, object_counts = {}, {}, []

    def measure_memory(step, *_):
        if step % (steps // 4) == 0:
            time.sleep(2.5)  # Ray frees objects once a second.
            summary = memory_summary(ray.get_runtime_context().gcs_address, stats_only=True)
            object_counts.append(int(re.search(r"Plasma memory usage \d+ MiB, (\d+) objects", summary)[1]))
            untrimmed_totals[step] = sum(measure_private_bytes().values())
            release_free_memory()
            sizes[step] = measure_private_bytes()
            print(f"step {step}: {untrimmed_totals[step] / 1e6:.0f} MB, {object_counts[-1]} object(s) in the store")

    settings = TrainSettings(**make_training_options(tiny_model, tiny_tasks, steps, max_staleness=1))
    train(settings, tmp_path, measure_memory, advantages=lambda rewards: [(-1.0) ** n for n in range(len(rewards))])
    middle_sizes, final_sizes = sizes[steps // 2], sizes[steps]
    bytes_per_step = {name: (size - middle_sizes.get(name, 0)) / (steps // 2) for name, size in final_sizes.items()}
    print(f"Growth in bytes per step: {bytes_per_step}")
    assert {name: growth for name, growth in bytes_per_step.items() if growth >= 10e3} == {}
    assert sum(bytes_per_step.values()) < 40e3
    # Heap fragmentation shows only before trimming, when the learner's free heap pages vary by about 5 MB.
    assert untrimmed_totals[steps] - untrimmed_totals[steps // 2] < 20e6
    assert max(object_counts) <= 2
