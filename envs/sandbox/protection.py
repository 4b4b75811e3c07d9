"""Selection of the workspace files that belong to the check, which ignores the agent's changes to them."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from envs.sandbox.task import Check
from envs.sandbox.temp_directory import remove_path

_CODE_SUFFIX = r"\.(py|[cm]?[jt]sx?|sh|bash|bats|c|cc|cpp|go|rs|java|rb|pl|php|lua)$"
TEST_PATH = re.compile(
    rf"(^|/)(tests?|__tests__)/|((^|/)(tests?|run_?tests?|test_[^/]*)|[_.](test|spec)){_CODE_SUFFIX}"
)
_CHECK_SCRIPT = re.compile(rf"(^|/)(check|verify|grade|grader){_CODE_SUFFIX}")
_SOLUTION_FILE = re.compile(rf"(^|/)(sol|solution|main){_CODE_SUFFIX}")
_RUNNER_FILE = re.compile(
    r"(^|/)(unittest|doctest|_?pytest|pluggy|conftest|sitecustomize|usercustomize)(\.pyc?|(\.[\w-]+)?\.so|/.*)?$"
    r"|(^|/)\.?pytest\.(ini|toml)$"
)
_BUILD_FILES = {
    re.compile(r"\bmake\b[^;&|\n]*\b(tests?|check)\b"): ("GNUmakefile", "makefile", "Makefile"),
    re.compile(r"\b(npm|yarn|pnpm)( run)? test\b"): ("package.json",),
}


class Protection(NamedTuple):
    files: dict[str, str]
    """`check.files`, and the starting files that are tests or configure their runner."""
    starting_files: Mapping[str, str]
    build_files: frozenset[str]
    editable_files: frozenset[str]
    unchanged_files: list[str]
    """The starting files that the agent did not change."""
    helper_files: list[str]
    """The `unchanged_files` that are not solutions. Their functions may end a test."""

    def remove_overrides(self, root: Path) -> None:
        """Delete from `root` the files that the agent added to shadow or configure the test runner."""
        for directory, directory_names, file_names in root.walk():
            packages = [name for name in directory_names if any((directory / name).glob("__*__.py*"))]
            for path in [directory / name for name in packages + file_names]:
                name = str(path.relative_to(root))
                if not (_RUNNER_FILE.fullmatch(path.name) or name in self.build_files) or self._is_provided(name):
                    continue
                directory.chmod(0o755)
                remove_path(path)
                if path.name == "conftest.py":
                    # Even an empty one puts its directory on pytest's `sys.path`, which a solution may rely on.
                    path.touch()
                    path.chmod(0o644)

    def _is_provided(self, name: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(name) for path in (*self.files, *self.editable_files))


def select_protected_files(
    check: Check, starting_files: Mapping[str, str], prompt: str, has_text: Callable[[str, str], bool]
) -> Protection:
    """Classify `starting_files` for one run of `check`. `has_text` reads the workspace, so the result can change."""
    commands = "\n".join(filter(None, [check.command, *(case.command for case in check.cases)]))
    build_files: set[str] = set()
    for pattern, names in _BUILD_FILES.items():
        # A build file that the prompt names, or that the task does not provide, is part of the solution.
        is_provided = any(name in starting_files or name in check.files for name in names)
        if is_provided and pattern.search(commands) and not any(name in prompt for name in names):
            build_files.update(names)

    def is_protected(name: str) -> bool:
        if TEST_PATH.search(name):
            # A blank test file is a placeholder that the agent is expected to write.
            return bool(starting_files[name].strip()) or name.endswith("__init__.py")
        return bool(
            _RUNNER_FILE.search(name) or name in build_files or (_CHECK_SCRIPT.search(name) and name in commands)
        )

    editable = frozenset(str(PurePosixPath(name)) for name in check.editable)
    files = {name: text for name, text in starting_files.items() if name not in editable and is_protected(name)}
    unchanged = [name for name, text in starting_files.items() if has_text(name, text)]
    prompt_words = set(re.findall(r"[\w.-]*\w", prompt))
    helpers = [
        name
        for name in unchanged
        if not (name in editable or _SOLUTION_FILE.search(name) or PurePosixPath(name).name in prompt_words)
    ]
    return Protection(files | check.files, starting_files, frozenset(build_files), editable, unchanged, helpers)
