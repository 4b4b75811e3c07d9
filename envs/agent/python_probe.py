"""A script that prints the files that a Python agent needs, as JSON. It runs in the agent's interpreter, 3.8 or newer.

Its arguments are a script's path, `-m` and a module's name, or none. It parses the agent's code and never executes it.
"""

from __future__ import annotations

import ast
import json
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_SITE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def _is_installed(path: Path) -> bool:
    return bool(_SITE_DIRECTORY_NAMES & set(path.parts)) or Path(sysconfig.get_path("stdlib")) in path.parents


def _find_module_files(name: str, locations: list[str] | None = None) -> Iterator[Path]:
    """Yield the files, other than installed ones, that importing `name` from `locations` or `sys.path` executes."""
    for part in name.split("."):
        with suppress(ValueError):  # `__main__` has no spec.
            if spec := find_spec(part) if locations is None else PathFinder.find_spec(part, locations):
                if spec.has_location and spec.origin and not _is_installed(Path(spec.origin)):
                    yield Path(spec.origin)
                locations = list(spec.submodule_search_locations or ())
                continue
        return


def _find_imported_files(path: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _find_module_files(alias.name)
        elif isinstance(node, ast.ImportFrom):
            locations = [str(path.parents[node.level - 1])] if node.level else None
            for alias in node.names:
                yield from _find_module_files(".".join(filter(None, [node.module, alias.name])), locations)


def _list_required_modules(script: Path) -> list[str]:
    """Return the modules that `script` imports unconditionally, unless it may change where they are found."""
    source = script.read_bytes()
    statements = [] if b"sys.path" in source else ast.parse(source, str(script)).body
    names = [alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names]
    return names + [node.module for node in statements if isinstance(node, ast.ImportFrom) and node.module]


def main() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    pending_files, required_modules = [], []
    if len(sys.argv) == 3:
        sys.path.insert(0, str(Path.cwd()))
        pending_files, required_modules = list(_find_module_files(f"{sys.argv[2]}.__main__")), [sys.argv[2]]
    elif len(sys.argv) == 2:
        script = Path(sys.argv[1])
        sys.path.insert(0, str(script.resolve().parent))
        pending_files, required_modules = [script], _list_required_modules(script)
    sources = set()
    while pending_files:
        if (path := pending_files.pop()) not in sources:
            sources.add(path)
            with suppress(SyntaxError, ValueError):  # An extension module, or one for another Python version.
                pending_files += _find_imported_files(path)
    prefixes = {sys.prefix, sys.base_prefix}
    # A prefix may be a project's directory, or ~/.local, so only the parts of an installation are listed.
    libraries = [Path(prefix, name) for prefix in prefixes for name in ("bin", "lib", "lib64", "ssl", "pyvenv.cfg")]
    libraries += [Path(entry) for entry in sys.path if Path(entry).name in _SITE_DIRECTORY_NAMES]
    report = {
        "executable": sys.executable,
        "user_base": site.getuserbase(),
        "libraries": libraries,
        "sources": list(sources),
        "missing_modules": [name for name in required_modules if not find_spec(name.partition(".")[0])],
    }
    print(json.dumps(report, default=str))


if __name__ == "__main__":
    main()
