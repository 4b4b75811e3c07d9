"""Readers for text lines and JSON, with errors that name the file, the line and the cause."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from envs.errors import InputError

MAX_LINE_BYTES = 16 * 2**20
_JSONL_HINT = "write one complete JSON object on each line"

_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


class VerbatimFloat(float):
    """A JSON number whose str() is its text in the file, so that 2.70 does not become 2.7."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def build_unique_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raise `ValueError` for a duplicate key, where `json` silently keeps the last value."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r:.60} appears twice")
        result[key] = value
    return result


def normalize_keys(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """Return `build_unique_dict` of `pairs`, with lower-cased and stripped text keys. A Python literal has others."""
    return build_unique_dict((str(key).strip().lower(), value) for key, value in pairs)


def read_lines(path: Path, max_bytes: int = MAX_LINE_BYTES, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of `path`, with LF line endings and no byte-order mark."""
    try:
        # Undecodable bytes are escaped, so that the error can name their line.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for line_number, line in enumerate(iter(lambda: file.readline(max_bytes + 1), ""), 1):
                if "\0" in line or (not line.isascii() and _UNDECODABLE_BYTE.search(line)):
                    cause = " (it contains a NUL byte)" * ("\0" in line)
                    raise InputError(f"{path}:{line_number}: not UTF-8 text{cause}; save the file as UTF-8")
                if len(line.encode()) > max_bytes:
                    raise InputError(f"{path}:{line_number}: the line is longer than {max_bytes // 2**20} MiB")
                yield line_number, line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:  # UTF-16 has invalid sequences that cannot be escaped.
        raise InputError(f"{path}: not valid {encoding} text ({error.reason}); save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def read_records(path: Path, normalizes_keys: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and JSON object of each non-blank line of `path`, by default with normalized keys."""
    for line_number, line in read_lines(path):
        if text := line.strip():
            try:
                record = normalize_keys(_parse_line(text).items()) if normalizes_keys else _parse_line(text)
            except ValueError as error:
                raise InputError(f"{path}:{line_number}: {error}") from None
            yield line_number, record


def parse_json(text: str) -> Any:
    """Parse `text` as a JSON value that can be serialized again. Otherwise raise `ValueError` with the cause."""
    try:
        value = json.loads(
            text,
            object_pairs_hook=build_unique_dict,
            parse_float=VerbatimFloat,
            parse_int=_parse_integer,
            parse_constant=_reject_constant,
        )
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, " * ("\n" in text) + f"column {error.colno}"
        excerpt = text[max(error.pos - 10, 0) : error.pos + 10]
        raise ValueError(f"not valid JSON: {error.msg.removesuffix(' at')} at {position}, near {excerpt!r}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("a string contains a lone surrogate (half of a \\uD800 to \\uDFFF pair)") from None
    return value


def _parse_line(text: str) -> dict[str, Any]:
    if text.startswith("["):
        raise ValueError(f"this is a JSON array; {_JSONL_HINT}")
    if not text.startswith("{"):
        raise ValueError(f"not a JSON object: {text!r:.40}; {_JSONL_HINT}")
    if text.endswith(("{", "[", ",")):
        raise ValueError(f"this looks like pretty-printed JSON, or a list with commas; {_JSONL_HINT}")
    return parse_json(text)


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"an integer of {len(text):,} digits is too long; put it in quotes") from None


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"not valid JSON: {constant} is not a JSON value")
