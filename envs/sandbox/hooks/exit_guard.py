"""A hook that fails a Python test process that exits with status 0 before its test has finished.

Imported at startup by the sandbox's interpreter, which may be as old as 3.8. To keep startup fast it uses no `pathlib`
or `json`, and `re` only for inline source. `envs.sandbox.guard` writes the lists that it reads.
"""

# ruff: noqa: PTH100, PTH113, PTH118, PTH119, PTH123
from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType
    from typing import Any, NoReturn

GUARD_DIRECTORY = os.path.abspath(os.path.join(__file__, "../../../.."))
NESTED_VARIABLE = "CHECK_GUARD_NESTED"
INLINE_FILENAME = "<command>"
ENTRY_EVENTS = {"cpython.run_file", "cpython.run_module", "cpython.run_command", "cpython.run_stdin"}


def read_file(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


def read_list(name: str) -> list[str]:
    return os.fsdecode(read_file(f"{GUARD_DIRECTORY}/{name}")).split("\0")


def resolve_entry(event: str, target: str) -> str:
    """Return the entry point as the lists name it: an absolute path, a runner's name, or "inline"."""
    if event not in ("cpython.run_file", "cpython.run_module"):
        return "inline"
    if os.path.basename(target) in read_list("runners"):
        return os.path.basename(target)
    if event == "cpython.run_file":
        return os.path.abspath(target)
    stems = [os.path.abspath(os.path.join(directory, *target.split("."))) for directory in sys.path]
    return next(filter(os.path.isfile, (stem + suffix for stem in stems for suffix in ("/__main__.py", ".py"))), target)


def is_test_source(source: bytes) -> bool:
    import re

    return bool(re.search(read_list("test_pattern")[0], os.fsdecode(source)))


def read_source(event: str, target: str) -> bytes:
    """Return the main program's source. It is empty for a module, which `runpy` loads."""
    if event == "cpython.run_command":
        return os.fsencode(target)
    if event == "cpython.run_stdin":
        return sys.stdin.buffer.read()
    return read_file(target) if event == "cpython.run_file" else b""


def count_solution_lines(source: bytes) -> int:
    """Return the line count before a test that was appended to a solution, as by `cat solution.py test.py`."""
    tests = [read_file(path) for path in read_list("entries") if path.endswith(".py")]
    return min((source[: -len(test)].count(b"\n") for test in tests if test and source.endswith(test)), default=0)


def run_entry(event: str, target: str, source: bytes) -> None:
    """Run the main program as the interpreter would."""
    if event == "cpython.run_module":
        import runpy

        # The target of `python3 directory` is "__main__", and its `sys.argv[0]` stays as it is.
        runpy._run_module_as_main(target, target != "__main__")  # type: ignore[attr-defined]
        return
    namespace = vars(sys.modules["__main__"])
    filename = INLINE_FILENAME
    if event == "cpython.run_file":
        namespace["__file__"] = filename = target
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)


def supervise_child(child_pid: int, finished: Any) -> NoReturn:
    """Forward signals to `child_pid` and exit as it does, except that status 0 requires `finished[0]`."""
    while True:
        signal_number = _signal.sigwait(_signal.valid_signals())
        if signal_number != _signal.SIGCHLD:
            os.kill(child_pid, signal_number)
        elif (result := os.waitpid(child_pid, os.WNOHANG))[0]:
            break
    status = result[1]
    if os.WIFSIGNALED(status):
        signal_number = os.WTERMSIG(status)
        if signal_number != _signal.SIGKILL:
            _signal.signal(signal_number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [signal_number])
        os.kill(os.getpid(), signal_number)
    if status == 0 and not finished[0]:
        with open(f"{GUARD_DIRECTORY}/early_exit", "w") as report:
            report.write("1")
        os._exit(1)
    os._exit(os.WEXITSTATUS(status))


class Guard:
    """A test's child process, which sets a byte of shared memory once the test's own code has ended it."""

    def __init__(self, entry: str, solution_line_count: int) -> None:
        import mmap

        self.entry = entry
        self.solution_line_count = solution_line_count
        self.check_files = set(read_list("check_files"))
        self.helpers = set(read_list("helpers"))
        self.workspace = read_list("workspace")[0] + "/"
        self.finished = mmap.mmap(-1, 1)
        signal_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        if child_pid := os.fork():
            supervise_child(child_pid, self.finished)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, signal_mask)
        self.pid = os.getpid()

    def run_test(self, event: str, target: str, source: bytes) -> NoReturn:
        frames: list[FrameType] = []
        exit_process = os._exit

        def exit_immediately(status: int) -> NoReturn:
            self.record_immediate_exit()
            exit_process(status)

        os._exit = exit_immediately
        try:
            run_entry(event, target, source)
            raise SystemExit
        except SystemExit as error:
            traceback = error.__traceback__
            while traceback:
                frames.append(traceback.tb_frame)
                traceback = traceback.tb_next
            if not error.code and "solution" not in self.get_owners(frames):
                self.mark_finished()
            raise

    def record_immediate_exit(self) -> None:
        """Mark the test finished if its code, not a solution or exit handler, called `os._exit` or `os.exec*`."""
        frames = [sys._getframe()]
        while caller := frames[-1].f_back:
            frames.append(caller)
        if self.get_owners(frames) - {"library", "helper"} == {"check"}:
            self.mark_finished()

    def mark_finished(self) -> None:
        if os.getpid() == self.pid:
            self.finished[0] = 1

    def get_owners(self, frames: Iterable[FrameType]) -> set[str]:
        return {self.get_owner(frame) for frame in frames}

    def get_owner(self, frame: FrameType) -> str:
        filename = frame.f_code.co_filename
        path = filename if filename.startswith("<") else os.path.abspath(filename)
        if path in (self.entry, INLINE_FILENAME):
            return "solution" if 0 < (frame.f_lineno or 0) <= self.solution_line_count else "check"
        if path in self.check_files:
            return "check"
        if path in self.helpers and frame.f_code.co_name != "<module>":
            return "helper"
        # "<string>" is code passed to `exec`, which is how some tests load a solution.
        return "solution" if path == "<string>" or path.startswith(self.workspace) else "library"


guard: Guard | None = None


def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Run a test's main program from its audit `event`: only this exposes the traceback of its SystemExit."""
    global guard
    if guard:
        if event == "os.exec":
            guard.record_immediate_exit()
    elif event in ENTRY_EVENTS:
        target = arguments[0] if arguments else ""
        entry = resolve_entry(event, target)
        is_test = entry in read_list("nested_entries" if NESTED_VARIABLE in os.environ else "entries")
        if not is_test and event != "cpython.run_file":
            return
        source = read_source(event, target)
        solution_line_count = count_solution_lines(source)
        if solution_line_count or (is_test and (entry != "inline" or is_test_source(source))):
            os.environ[NESTED_VARIABLE] = "1"
            guard = Guard(entry, solution_line_count)
            guard.run_test(event, target, source)
        elif event == "cpython.run_stdin":
            # `read_source` has consumed the program, so the interpreter cannot run it.
            run_entry(event, target, source)
            raise SystemExit


# Without this attribute, coverage tools and debuggers could not trace the test.
handle_audit_event.__cantrace__ = True  # type: ignore[attr-defined]
sys.addaudithook(handle_audit_event)
