"""Installation of the `hooks`, which prevent a solution from ending a check's test with status 0."""

import functools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from envs.sandbox.protection import TEST_PATH, Protection
from envs.sandbox.sandbox import ENVIRONMENT_VARIABLES, OVERLAY_MOUNT_POINT, Overlay
from envs.sandbox.temp_directory import remove_path
from envs.sandbox.workspace import Workspace

TEST_RUNNERS = ("unittest", "doctest", "pytest", "py.test", "pytest-3", "mocha", "_mocha", "jest")
SITE_PACKAGES = "lib/python3.8/site-packages"
REPORT_FILES = ("early_exit", "sourcing")

# Node.js compiles this pattern too.
_ASSERTION = (
    r"assert|(?:raise|throw) (?!SystemExit\([\w.]*main\()|unittest|doctest|pytest|\bexit\((?![\w.]*main\()"
    r"|[^\s_=!] ?[=!]=+(?! ?(?:=|module\b))"
)
# A launcher consists of these statements and at most one call.
_LAUNCHER_SETUP = re.compile(
    r'"{3}[\s\S]*?"{3}|(?:#|//).*|if __name__ == \S+:|if \(require\.main === module\)|.use strict.'
    r"|\b(?:import |from |sys\.(?:path|argv|stdin) ?[=.\[]|os\.(?:chdir|environ)\b)[^;\n]*"
    r"|(?:(?:const|let|var) [^=\n]*= *)?require\([^()]*\)"
)
_LAUNCHER_CALL = re.compile(r"[\s;]*+(?:(?:[\w.]*exit|raise SystemExit)\()?(?:[\w.]*\([^()]*\))?\)?[\s;]*")

_SHELL_SHEBANG = re.compile(r"#!.*\b(ba|da)?sh\b")
_SHELL = r"(?<![\w.-])(?:ba|da)?sh(?:[ ]+-\w*)*"
_HEREDOC = (
    r"""(?<!<)<<(?!<)(?:.*[^<]<<)?-?[ \t]*['"\\]?(?P<{0}>(?<=['"])[^'"\n]++|[\w.-]++).*\n"""
    r"(?P<{0}_body>(?:.*\n)*?)\t*(?P={0})$"
)
_WORD = r"""(?!\#)(?:\$\([^()\n]*\)|"(?:\$\([^()\n]*\)|\\.|[^"\n])*+"|'[^'\n]*'|\\.|[^\s;&|()<>"'\\])++"""
# Matching comments, here-documents and strings as whole tokens keeps their text from matching as a command.
_SHELL_TOKEN = re.compile(
    rf"""
    \\[\s\S] | (?<![^\s;])\#.* | =\([^()]*\) | \$'(?:\\.|[^'\\])*+'
    | (?P<interpreter>{_SHELL}(?:(?<=c)[ ]+|[ ]*(?=<<)) | \beval[ ]+)?
      (?: {_HEREDOC.format("heredoc")}
        | '(?P<single_quoted>[^']*)'
        | "(?P<double_quoted>(?:{_HEREDOC.format("quoted_heredoc")}|\$\([^()\n]*\)|\\[\s\S]|[^"\\])*+)" )
    | (?:(?<!\\\n)^|[;{{]|&&|\|\||\b(?:if|then|do|else)[ \t])[ \t]*
      (?P<command>(?:\.|source)[ \t]+(?P<file>{_WORD})(?:(?:[ \t]|\\\n)*+(?:&?[<>]>?&?[ \t]*)?{_WORD})*+)
      (?=[ \t]*(?:$|[;\#]|&&|\|\|))
    """,
    re.MULTILINE | re.VERBOSE,
)


def guard_sourcing(script: str, protection: Protection) -> str:
    """Return `script` with the shell hooks around each command that sources a file other than `protection.files`."""

    def rewrite_token(match: re.Match[str]) -> str:
        if match["interpreter"]:
            group = next(name for name in ("heredoc_body", "single_quoted", "double_quoted") if match[name] is not None)
            text = guard_sourcing(match[group], protection)
        elif match["command"] and not _names_any_file(match["file"], protection.files):
            # The default applies after `env -i`.
            before, after = (
                f". ${{CHECK_GUARD:={OVERLAY_MOUNT_POINT}}}/{name}_source.sh" for name in ("before", "after")
            )
            if _names_any_file(match["file"], protection.helper_files):
                before += "; unalias exit"
            group, text = "command", f"{{ {before}; {match['command']}; {after}; }}"
        else:
            return match[0]
        return script[match.start() : match.start(group)] + text + script[match.end(group) : match.end()]

    return _SHELL_TOKEN.sub(rewrite_token, script)


def _names_any_file(word: str, paths: Collection[str]) -> bool:
    return PurePosixPath(word.strip("\"'")).name in {PurePosixPath(path).name for path in paths}


def guard_shell_scripts(protection: Protection) -> dict[str, str]:
    return {
        name: guard_sourcing(text, protection)
        if name.endswith((".sh", ".bash")) or _SHELL_SHEBANG.match(text)
        else text
        for name, text in protection.files.items()
    }


@contextmanager
def install_guard(workspace: Workspace, protection: Protection) -> Iterator[Overlay]:
    """Yield the hooks' overlay. It is a virtual environment and a user base, so `python3 -I` and `pytest` load it."""
    directory = workspace.root.with_name("guard")
    overlay_path = workspace.sandbox.get_overlay_path(directory)
    hook_inputs = _build_hook_inputs(workspace, protection)
    files = _read_static_files() | {name: "\0".join(items) for name, items in hook_inputs.items()}
    try:
        for name in (".", "bin", "lib", "lib/python3.8", SITE_PACKAGES):
            workspace.sandbox.create_directory(directory / name)
        for name, text in files.items():
            (directory / name).write_bytes(text.encode())
            os.chown(directory / name, *workspace.sandbox.owner_ids)
        for name, target in _find_interpreter_links().items():
            (directory / name).symlink_to(target)
        variables = {
            "CHECK_GUARD": overlay_path,
            "PATH": f"{overlay_path}/bin:{ENVIRONMENT_VARIABLES['PATH']}",
            "PYTHONUSERBASE": overlay_path,
            "NODE_OPTIONS": f'--require "{overlay_path}/exit_guard.cjs"',
        }
        yield Overlay(directory, REPORT_FILES, variables)
    finally:
        remove_path(directory)


def has_early_exit(overlay: Overlay) -> bool:
    """Return whether a hook in `overlay` turned an early exit into a failure."""
    return bool((overlay.directory / "early_exit").stat().st_size)


def has_unfinished_source(overlay: Overlay) -> bool:
    """Return whether a shell that used `overlay` exited while it was sourcing a solution."""
    return bool((overlay.directory / "sourcing").stat().st_size)


def _build_hook_inputs(workspace: Workspace, protection: Protection) -> dict[str, list[str]]:
    """Return the hooks' inputs. `entries` are guarded entry points; in a guarded process tree, `nested_entries` are."""
    root = workspace.sandbox.get_workspace_path(workspace.root)
    tests = [f"{root}/{name}" for name in protection.files if TEST_PATH.search(name)]
    programs = [name for name, text in protection.files.items() if not _is_launcher(text)]
    programs += [name for name in protection.unchanged_files if "assert" in protection.starting_files[name]]
    modules = [PurePosixPath(name) for name in programs if re.search(r"\.(py|[cm]?js)$", name)]
    test_pattern = "|".join([_ASSERTION, *map(_build_import_pattern, modules)])
    programs += [
        name for name, text in protection.files.items() if name not in programs and re.search(test_pattern, text)
    ]
    return {
        "workspace": [root],
        "runners": [*TEST_RUNNERS],
        "check_files": [f"{root}/{name}" for name in protection.files],
        "helpers": [f"{root}/{name}" for name in protection.helper_files],
        "test_pattern": [test_pattern],
        "nested_entries": [*TEST_RUNNERS, *tests],
        "entries": [*TEST_RUNNERS, *tests, "inline", *(f"{root}/{name}" for name in programs)],
    }


def _is_launcher(source: str) -> bool:
    return bool(_LAUNCHER_CALL.fullmatch(_LAUNCHER_SETUP.sub("", source))) and not re.search(_ASSERTION, source)


def _build_import_pattern(path: PurePosixPath) -> str:
    """Return a regex for Python or JavaScript source that imports `path` or quotes its file name."""
    module = path.parent if path.stem in ("__init__", "__main__", "index") and path.parent.name else path
    stem, package = re.escape(module.stem), re.escape(module.parent.name)
    return (
        rf"(?:^|[;\n])\s*(?:from |import (?:[\w.]+, *)*|from {package} import .*\b)(?:\w+\.)*{stem}\b"
        rf"""|(?:/{stem}|['"/]{re.escape(path.name)})['"]"""
    )


@functools.cache
def _read_static_files() -> dict[str, str]:
    hooks = Path(__file__).with_name("hooks")
    return {
        **{name: (hooks / name).read_text() for name in ("exit_guard.cjs", "before_source.sh", "after_source.sh")},
        **dict.fromkeys(REPORT_FILES, ""),
        f"{SITE_PACKAGES}/exit_guard.py": (hooks / "exit_guard.py").read_text(),
        f"{SITE_PACKAGES}/exit_guard.pth": "import exit_guard\n",
        "pyvenv.cfg": "include-system-site-packages = true\n",
    }


@functools.cache
def _find_interpreter_links() -> dict[str, str]:
    links = {f"lib/python3.{minor}": "python3.8" for minor in range(9, 20)}
    for directory in reversed(ENVIRONMENT_VARIABLES["PATH"].split(":")):
        for path in Path(directory).glob("python*"):
            if re.fullmatch(r"python[\d.]*", path.name) and path.resolve().is_relative_to("/usr"):
                links[f"bin/{path.name}"] = str(path)
    return links
