"""Performance tuning of a process: its allocator, its garbage collector and its threads."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

TENSOR_ENVIRONMENT = {
    # glibc returns each large tensor's pages to the kernel. The page faults on reuse double the step time on a CPU.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    # Small blocks retained by glibc's caches, or by oneDNN's for each new shape, would fragment the heap permanently.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96",
    "LRU_CACHE_CAPACITY": "32",
    # Keeps the current directory off `sys.path` of the Python processes that an engine starts.
    "PYTHONSAFEPATH": "1",
}


@contextmanager
def disable_gc_for_imports() -> Iterator[None]:
    """Disable garbage collection in the block. It takes a quarter of the time to import torch and `transformers`."""
    gc.disable()
    try:
        yield
    finally:
        _freeze_gc()
        gc.enable()


def raise_gc_threshold() -> None:
    """Collect garbage less often, not to rescan thousands of live episodes. Only for processes without tensors."""
    _freeze_gc()
    gc.set_threshold(20_000)


@contextmanager
def limit_loading_threads() -> Iterator[None]:
    """Halve torch's threads in the block. The roles load their models concurrently, and would contend for cores."""
    import torch

    torch.set_num_threads(max(1, (thread_count := torch.get_num_threads()) // 2))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _freeze_gc() -> None:
    gc.freeze()
    atexit.register(_prepare_exit)


def _prepare_exit() -> None:
    """Skip the final garbage collection, which takes a second, unless Triton would report its objects as leaks."""
    (gc.unfreeze if "triton" in sys.modules else gc.freeze)()
