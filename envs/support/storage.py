"""Run storage: a local directory, or any URI that pyarrow's file systems support.

Writing a file is atomic in both. That is the only guarantee required of a store.
"""

import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, Self
from urllib.parse import parse_qs, urlsplit

from envs.errors import InputError
from envs.support.atomic_write import write_atomically

_OBJECT_STORES = ("s3", "gcs", "abfs")
_UPLOAD_THREADS = 32
_READ_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class StorePath:
    """The subset of `Path` that a run needs, on one of pyarrow's file systems."""

    scheme: str
    filesystem: Any
    path: PurePosixPath
    uri: str = field(default="", repr=False, compare=False)
    """The URI that `filesystem` was opened from, with its options."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle `uri` instead of `filesystem`, whose own pickle omits options such as `tls_verify_certificates`."""
        if self.uri:
            return _reopen_store_path, (self.scheme, self.path, self.uri)
        return type(self), (self.scheme, self.filesystem, self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def name(self) -> str:
        return self.path.name

    def exists(self) -> bool:
        return self.filesystem.get_file_info(str(self.path)).type.name != "NotFound"

    def is_dir(self) -> bool:
        return self.filesystem.get_file_info(str(self.path)).type.name == "Directory"

    def list_file_infos(self) -> list[Any]:
        from pyarrow.fs import FileSelector

        return self.filesystem.get_file_info(FileSelector(str(self.path), allow_not_found=True))

    def iterdir(self) -> list[Self]:
        return [self / entry.base_name for entry in self.list_file_infos()]

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_file(str(self.path)) as file:
            return file.read()

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(self.filesystem.open_input_file(str(self.path)), _READ_BUFFER_BYTES)

    def write_bytes(self, data: bytes) -> None:
        # An object store's upload is atomic. Other file systems need parent directories and a rename.
        is_object_store = self.filesystem.type_name in _OBJECT_STORES
        write_path = self.path if is_object_store else self.path.with_name(f".{self.name}.partial")
        if not is_object_store:
            self.filesystem.create_dir(str(self.path.parent))
        with self.filesystem.open_output_stream(str(write_path), compression=None) as file:
            file.write(data)
        if not is_object_store:
            self.filesystem.move(str(write_path), str(self.path))

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self.filesystem.delete_file(str(self.path))


def _reopen_store_path(scheme: str, path: PurePosixPath, uri: str) -> StorePath:
    from pyarrow.fs import FileSystem

    return StorePath(scheme, FileSystem.from_uri(uri)[0], path, uri)


Location = Path | StorePath
PathOrUri = str | os.PathLike[str] | StorePath
"""A location, or its path or URI."""


def is_uri(name: object) -> bool:
    return bool(re.match(r"[\w+]{2,}:/", str(name)))


def resolve_location(name: PathOrUri) -> Location:
    if isinstance(name, StorePath):
        return name
    if not is_uri(name):
        return Path(name).expanduser()
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem

    # Restore the `//` that `Path` collapses in a URI.
    parts = urlsplit(re.sub(r"^(?!file:)([\w+]+):/(?!/)", r"\1://", str(name)))
    if parts.password:
        raise InputError("A URI is logged, so it must not contain a secret. Set credentials in environment variables.")
    if parts.scheme == "s3":  # A small object then takes one request, not the three of a multipart upload.
        parts = parts._replace(query=f"{parts.query}&allow_delayed_open=true".lstrip("&"))
    uri = f"{parts.scheme}://{parts.netloc}{parts.path}?{parts.query}".rstrip("?")
    try:
        filesystem, path = FileSystem.from_uri(uri)
    except (ArrowException, OSError, ValueError, ImportError) as error:
        raise InputError(f"{name} cannot be opened: {error}") from error
    if filesystem.type_name == "local":
        return Path(path)
    if parts.scheme == "s3" and "region" not in parse_qs(parts.query) and filesystem.region:
        uri += f"&region={filesystem.region}"  # Unpickling then needs no request for the bucket's region.
    return StorePath(parts.scheme, filesystem, PurePosixPath(path), uri)


def list_directory(directory: Location) -> list[Location]:
    """Return the non-hidden entries of `directory`, sorted by name. A missing directory has none."""
    paths: list[Location] = [*directory.iterdir()] if isinstance(directory, StorePath) or directory.is_dir() else []
    return sorted((entry for entry in paths if not entry.name.startswith(".")), key=lambda entry: entry.name)


def stat_files(directory: Location) -> dict[str, tuple[int, int]]:
    """Return the size and modification time in nanoseconds of each non-hidden file in `directory`, by name."""
    if isinstance(directory, StorePath):
        files = (
            entry for entry in directory.list_file_infos() if entry.is_file and not entry.base_name.startswith(".")
        )
        return {file.base_name: (file.size, file.mtime_ns) for file in files}
    stats = {path.name: path.stat() for path in list_directory(directory) if isinstance(path, Path) and path.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


@contextmanager
def report_corruption(path: Location | str) -> Iterator[None]:
    """Convert errors from parsing `path`, a file that this program wrote, to `InputError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def read_json_lines(path: Location, *, allow_partial_line: bool = False) -> list[Any]:
    """Return the records of `path`, if it exists. If `allow_partial_line`, ignore an unterminated last line."""
    data = path.read_bytes() if path.exists() else b""
    with report_corruption(path):
        return list(map(json.loads, data.split(b"\n")[:-1] if allow_partial_line else data.splitlines()))


def write_file(path: Location, data: bytes) -> None:
    if isinstance(path, Path):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    else:
        path.write_bytes(data)


def write_json(path: Location, value: Any, indent: int | None = None) -> None:
    write_file(path, json.dumps(value, indent=indent).encode() + b"\n")


def append_file(path: Location, data: bytes) -> None:
    if isinstance(path, Path):
        with path.open("ab", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
    else:
        path.write_bytes((path.read_bytes() if path.exists() else b"") + data)


def move_path(source: Location, target: Location) -> None:
    """Move the file or directory `source` to `target`. A directory's hidden files are deleted."""
    if source.is_dir():
        for entry in list_directory(source):
            move_path(entry, target / entry.name)
        remove_directory(source)
    else:
        write_file(target, source.read_bytes())
        source.unlink()


def remove_directory(directory: Location) -> None:
    if isinstance(directory, Path):
        shutil.rmtree(directory)
    elif directory.exists():
        directory.filesystem.delete_dir(str(directory.path))


class BatchFileWriter:
    """A writer of many files in one directory. Its writes are complete only after `flush` returns."""

    def __init__(self, directory: Location) -> None:
        self._directory, self._is_directory_created = directory, False
        self._executor = ThreadPoolExecutor(_UPLOAD_THREADS)
        self._uploads: list[Future[None]] = []

    def add_file(self, name: str, data: bytes) -> None:
        if isinstance(self._directory, StorePath):
            self._uploads.append(self._executor.submit((self._directory / name).write_bytes, data))
            return
        if not self._is_directory_created:
            self._directory.mkdir(exist_ok=True)
            self._is_directory_created = True
        with open(f"{self._directory}/{name}", "wb") as file:  # noqa: PTH123 (a Path costs as much as the write)
            file.write(data)

    def flush(self) -> None:
        for upload in self._uploads:
            upload.result()
        self._uploads = []
