"""Memory that another process on the same device can map: by CUDA IPC, or on a CPU as an anonymous file."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.multiprocessing.reductions import reduce_tensor


class SharedBuffer:
    def __init__(self, byte_count: int, device: str) -> None:
        self._stack = ExitStack()
        if device == "cuda":
            # A mapping keeps the whole allocator segment alive, so the buffer must not be part of a larger cached one.
            torch.cuda.empty_cache()
            self.tensor = torch.empty(byte_count, dtype=torch.uint8, device=device)
        else:
            self._path = self._stack.enter_context(create_memory_file())
            os.truncate(self._path, byte_count)
            self.tensor = _map_file(self._path)

    def export_handle(self) -> Callable[[], torch.Tensor]:
        """Return a picklable function that maps the buffer. Each mapping needs its own handle."""
        if self.tensor.is_cuda:
            rebuild_tensor, arguments = reduce_tensor(self.tensor)
            return partial(rebuild_tensor, *arguments)
        return partial(_map_file, self._path)


@contextmanager
def create_memory_file() -> Iterator[Path]:
    """Yield the path of an empty in-memory file, which is freed even if this process is killed."""
    close_on_exec = 1
    # Portable builds of Python, such as uv's and conda's, may lack `os.memfd_create`.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"weights", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb"):
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")


def _map_file(path: Path) -> torch.Tensor:
    return torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8)
