"""The built-in tools. Their names, parameters, docstrings and results are model input."""

import io
import itertools
import os
from typing import Annotated

from pydantic import Field

from envs.sandbox.workspace import Workspace, convert_os_errors
from envs.tools import ToolError

LineCount = Annotated[int, Field(ge=0)]

# Runs in the sandbox, so that the time and memory limits apply to any pattern. `find` follows no symlink.
_SEARCH_SCRIPT = r"""
grep -P -e "$1" /dev/null; [ $? = 1 ] || exit 2
find . -name .git -prune -o -type f -path "*/$2" -printf '%P\0' | sort -z | xargs -0r grep -HInP -e "$1" --
exit 0
"""


def read_file(
    workspace: Workspace, file_path: str, offset: LineCount | None = None, limit: LineCount | None = None
) -> str:
    """Read a text file in the workspace.

    Args:
        file_path: The file's path.
        offset: The first line to read, counting from 1.
        limit: The most lines to read.
    """
    data = workspace.read_file(file_path)
    start_index = min(max((offset or 1) - 1, 0), len(data))
    lines = itertools.islice(io.BytesIO(data), start_index, start_index + min(limit or len(data), len(data)))
    if data and not (data := b"".join(lines)):
        raise ToolError(f"{file_path} ends before line {offset}")
    return data.decode(errors="replace")


def write_file(workspace: Workspace, file_path: str, content: str) -> str:
    """Create or overwrite a file in the workspace.

    Args:
        file_path: The file's path. Missing folders are created.
        content: The file's whole text.
    """
    workspace.write_file(file_path, content.encode())
    return f"Wrote {file_path}"


def edit_file(
    workspace: Workspace, file_path: str, old_text: Annotated[str, Field(min_length=1)], new_text: str
) -> str:
    """Replace one piece of text in a file.

    Args:
        file_path: The file's path.
        old_text: The exact text to replace. It must occur once.
        new_text: The text to put in its place.
    """
    data, old_bytes = workspace.read_file(file_path), old_text.encode()
    if old_bytes not in data:
        raise ToolError(f"old_text does not occur in {file_path}")
    if data.find(old_bytes, data.find(old_bytes) + 1) >= 0:
        raise ToolError(f"old_text occurs more than once in {file_path}; include more of the text around it")
    workspace.write_file(file_path, data.replace(old_bytes, new_text.encode()))
    return f"Edited {file_path}"


def list_directory(workspace: Workspace, dir_path: str | None = None) -> str:
    """List a folder in the workspace.

    Args:
        dir_path: The folder's path. By default, the workspace itself.
    """
    name = dir_path or "."
    with convert_os_errors(name), os.scandir(bytes(workspace.resolve_path(name))) as entries:
        names = sorted(entry.name + b"/" * entry.is_dir(follow_symlinks=False) for entry in entries)
    return b"\n".join(names).decode(errors="replace")


def search_code(workspace: Workspace, pattern: str, file_pattern: str | None = None) -> str:
    """Find the lines that match a pattern in the workspace's text files.

    Args:
        pattern: A Perl-style regular expression.
        file_pattern: A glob for the files to search, such as *.py.
    """
    path_glob = (file_pattern or "*").replace("**/", "")
    return _capture_output(workspace, ["sh", "-c", _SEARCH_SCRIPT, "sh", pattern, path_glob], timeout=None)


def run_command(workspace: Workspace, command: str, timeout: Annotated[float, Field(gt=0)] | None = None) -> str:
    """Run a bash command in the workspace. Only files in the workspace outlast it.

    Args:
        command: The command line.
        timeout: Seconds after which to stop it.
    """
    return _capture_output(workspace, ["bash", "-c", "--", command], timeout)


def _capture_output(workspace: Workspace, command: list[str], timeout: float | None) -> str:
    result = workspace.run_command(command, timeout)
    text = result.output.decode(errors="replace")
    if result.failure:
        raise ToolError(f"the command {result.failure}\n{text}".rstrip())
    return text


FILE_TOOLS = (read_file, write_file, edit_file, list_directory)
COMMAND_TOOLS = (search_code, run_command)
