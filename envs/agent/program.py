"""Discovery of the files that an agent's command needs: its programs, their interpreters and the imported sources.

No directory of the user's project is exposed as a whole, so the task files, run directories and secrets that lie beside
the agent stay hidden.
"""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from envs.agent.shell_words import iterate_commands, replace_words
from envs.errors import InputError
from envs.sandbox.sandbox import ENVIRONMENT_VARIABLES

_PYTHON_NAME = re.compile(r"python[\d.]*t?")
_NODE_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")
SOURCE_SUFFIXES = (".py", ".sh", ".bash", *_NODE_SUFFIXES)
_NODE_IMPORT = re.compile(r"""(?:from|import|require)\s*\(?\s*["'](\.\.?/[^"'\n]*)["']""")
_SYSTEM_PATH = ENVIRONMENT_VARIABLES["PATH"].split(":")


class Invocation(NamedTuple):
    """A command, and the context in which the user gave it."""

    command: str
    directory: Path
    allowed_paths: tuple[str, ...]
    search_path: str
    python_path: str


class Program(NamedTuple):
    command: str
    """The command with absolute paths, so that it runs in any workspace."""
    paths: set[Path]
    variables: dict[str, str]
    named_paths: list[Path]
    """The `paths` that the command or `env.allow` names."""


@functools.cache
def find_program(invocation: Invocation) -> Program:
    """Return what `invocation` needs on this node. Raise `InputError` if it cannot run here."""
    try:
        return _ProgramFinder(invocation).build_program()
    except OSError as error:
        raise InputError(f"env.command: {error}") from None


class _ProgramFinder:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._paths: set[Path] = set()
        self._variables: dict[str, str] = {}
        self._program_directories: list[str] = []
        self._import_directories = self._resolve_path_list(invocation.python_path)
        self._allowed_paths = [self._resolve_name(name) for name in invocation.allowed_paths]
        self._python: Path | None = None

    def build_program(self) -> Program:
        named_files: list[Path] = []
        command = replace_words(self._invocation.command, functools.partial(self._replace_word, files=named_files))
        self._add_commands(command)
        for path in [*named_files, *self._allowed_paths]:
            self._add_file(path)
        self._variables["PATH"] = ":".join(dict.fromkeys([*self._program_directories, *_SYSTEM_PATH]))
        if self._import_directories:
            self._variables["PYTHONPATH"] = ":".join(self._import_directories)
        return Program(command, self._paths, self._variables, [*named_files, *self._allowed_paths])

    def _replace_word(self, prefix: str, value: str, files: list[Path]) -> str | None:
        """Return `value` as an absolute path if it is allowed or names a file, and append that path to `files`."""
        if prefix == "PYTHONPATH=" and "$" not in value:
            self._import_directories = self._resolve_path_list(value)
            return ":".join(self._import_directories)
        is_allowed = any(map((path := self._resolve_name(value)).is_relative_to, self._allowed_paths))
        # A word without a dot or a slash may be a subcommand or a model's name.
        is_file = re.search("[./]", value) and not re.match("/(dev|proc)/", value) and os.path.isfile(path)  # noqa: PTH113
        if not is_file and not (is_allowed and os.path.exists(path)):  # noqa: PTH110 (any word is a valid argument)
            return None
        if re.search(r"^\.env\b|\.env$", path.name) and not is_allowed:
            raise InputError(f"env.command names {value}, whose secrets the model could read. Add it to env.allow.")
        files.append(path)
        return str(path)

    def _resolve_name(self, name: str) -> Path:
        return Path(os.path.normpath(self._invocation.directory / re.sub("^~(?=/)", lambda _: str(Path.home()), name)))

    def _resolve_path_list(self, value: str) -> list[str]:
        return [str(self._invocation.directory / entry) for entry in value.split(":") if entry]

    def _add_commands(self, script: str) -> None:
        for name, *arguments in iterate_commands(script):
            self._add_program(name, arguments)

    def _add_program(self, name: str, arguments: Sequence[str] = ()) -> None:
        """Add the executable `name`. A shell builtin, or a file in the workspace, is not found and needs nothing."""
        search_path = [self._invocation.search_path, os.environ.get("PATH", ""), str(Path(sys.executable).parent)]
        if not (found := shutil.which(name, path=":".join(search_path))):
            return
        # A version manager's shim cannot run in the sandbox, so an interpreter is asked for its own path.
        if _PYTHON_NAME.fullmatch((path := self._invocation.directory / found).name):
            self._python = path
            module = re.match(r"(?:-\w+ )*?-m ([\w.]+)", " ".join(arguments))
            path = self._probe_python(["-m", module[1]] if module else [])
        elif path.name == "node":
            path = Path(self._run_probe([path, "-p", "process.execPath"]).strip())
        self._add_file(path)
        if "/" not in name and str(path.parent) not in _SYSTEM_PATH:
            self._program_directories.append(str(path.parent))

    def _add_file(self, path: Path) -> None:
        """Add `path`, and the interpreter and the sources that it needs if it is a program."""
        if path in self._paths:
            return
        self._paths.add(path)
        if not (path := path.resolve()).is_file():
            return
        with path.open("rb") as file:
            header = file.readline(512).decode(errors="replace")
        interpreter = next(iterate_commands(re.sub(r"^#! *(\S*/env )?", "", header)), []) if header[:2] == "#!" else []
        if interpreter and (path.parent.parent / "pyvenv.cfg").exists():
            # For a long or relocatable path, installers start Python from a shell header.
            interpreter = [str(path.with_name("python"))]
        if interpreter:
            self._add_program(interpreter[0])
        language = Path(interpreter[0]).name if interpreter else ""
        if path.suffix == ".py" or _PYTHON_NAME.fullmatch(language):
            self._probe_python([str(path)])
        elif path.suffix in _NODE_SUFFIXES or language == "node":
            self._add_node_imports(path)
        elif path.suffix in (".sh", ".bash") or language in ("sh", "bash"):
            self._add_commands(text := path.read_text(errors="replace"))
            self._add_sources(path.parent / name for name in re.findall(r"[\w.][\w./-]*", text))
        elif header.startswith("\x7fELF") and path.parent.name == "bin":
            self._paths.add(path.parent.with_name("lib"))

    def _add_node_imports(self, path: Path) -> None:
        self._paths.update(parent / name for parent in path.parents for name in ("node_modules", "package.json"))
        if "node_modules" not in path.parts:
            for name in _NODE_IMPORT.findall(path.read_text(errors="replace")):
                stems = [name, name.removesuffix(".js"), f"{name}/index"]
                self._add_sources(path.parent / (stem + end) for stem in stems for end in ("", *_NODE_SUFFIXES))

    def _add_sources(self, candidates: Iterable[Path]) -> None:
        for path in candidates:
            if path.suffix in SOURCE_SUFFIXES and path.is_file():
                self._add_file(Path(os.path.normpath(path)))

    def _probe_python(self, arguments: Sequence[str]) -> Path:
        """Add the last Python that was found, and the sources of `arguments`. Return the interpreter's real path."""
        python = self._python or Path(sys.executable)
        output = self._run_probe([python, Path(__file__).with_name("python_probe.py"), *arguments])
        report = json.loads(output.splitlines()[-1])
        if self._python and report["missing_modules"]:
            raise InputError(
                f"env.command: {python} has no module {report['missing_modules'][0]}, which {arguments[-1]} needs."
            )
        self._paths.update(map(Path, [*report["sources"], *report["libraries"] * bool(self._python)]))
        self._variables["PYTHONUSERBASE"] = report["user_base"]
        if arguments[1:] and report["sources"]:  # `-m` finds local modules through the working directory.
            self._import_directories.append(str(self._invocation.directory))
        return Path(report["executable"])

    def _run_probe(self, command: Sequence[str | Path]) -> str:
        variables = os.environ | {"PYTHONPATH": ":".join(self._import_directories)}
        result = subprocess.run(
            command,
            cwd=self._invocation.directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if result.returncode:
            cause = "\n".join(result.stderr.decode(errors="replace").splitlines()[-4:])
            raise InputError(f"env.command cannot run with {command[0]}:\n{cause}")
        return result.stdout.decode()
