"""Scoring of a workspace by the task's check."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from envs.errors import InputError
from envs.sandbox.guard import guard_shell_scripts, guard_sourcing, has_early_exit, has_unfinished_source, install_guard
from envs.sandbox.process import CommandResult
from envs.sandbox.protection import Protection, select_protected_files
from envs.sandbox.sandbox import Overlay, Sandbox
from envs.sandbox.task import Case, Check, parse_setup
from envs.sandbox.workspace import Workspace
from envs.tasks import Task

# A variable that is set to an absolute path, or PATH itself, may provide the program.
_COMMAND_PREFIX = r"cd [\w./-]+ *&& *|timeout \d+s? +|(?!PATH=)\w+=(?!/)[\w./:-]* +"
_PROGRAM = re.compile(rf"\s*(?:{_COMMAND_PREFIX})*(python[\d.]* -m pytest|[\w.+-]+)(?:$|\s(?!\s*\())")
EARLY_EXIT_FEEDBACK = (
    "Your code ended the check early, before its tests had finished. It must not exit while it is imported or called."
)


class CheckResult(NamedTuple):
    score: float
    feedback: str
    """Model input. It includes neither the check nor its output, which could leak the expected outputs."""


def require_programs(sandbox: Sandbox, tasks: Iterable[Task]) -> None:
    """Raise `InputError` if a check of `tasks` starts with a program that `sandbox` lacks: it would always score 0."""
    task_id_by_program: dict[str, str] = {}
    for task in tasks:
        if check := parse_setup(task).check:
            for command in [case.command or check.command for case in check.cases] or [check.command]:
                if program := _PROGRAM.match(command or ""):
                    task_id_by_program.setdefault(program[1], task.task_id)
    script = """while read -r name arguments; do
        command -v -- "$name" > /dev/null &&
            { [ -z "$arguments" ] || "$name" $arguments --version > /dev/null 2>&1; } ||
            echo $name $arguments
    done"""
    result = sandbox.run_in_empty_workspace(["bash", "-c", script], "\n".join([*task_id_by_program, ""]).encode())
    for name in result.output.decode().splitlines():
        raise InputError(
            f"The check of task {task_id_by_program[name]} runs {name}, which the sandbox does not have. "
            "Install it system-wide, under /usr or /usr/local."
        )


def run_check(check: Check, workspace: Workspace, starting_files: Mapping[str, str], prompt: str) -> CheckResult:
    """Run `check` on a copy of `workspace` in which the protected `starting_files` are restored."""
    protection = select_protected_files(check, starting_files, prompt, workspace.has_text)
    modified = [name for name in protection.files if name not in check.files and name not in protection.unchanged_files]
    with workspace.use_copy(protection.files if check.cases else guard_shell_scripts(protection)):
        protection.remove_overrides(workspace.root)
        result = _run_cases(check, workspace) if check.cases else _run_guarded_command(check, workspace, protection)
    if modified:
        notice = f"The check ignores your changes to {', '.join(modified):.200}."
        return CheckResult(result.score, f"{result.feedback} {notice}")
    return result


def _run_guarded_command(check: Check, workspace: Workspace, protection: Protection) -> CheckResult:
    command = guard_sourcing(check.command or "", protection)
    with install_guard(workspace, protection) as overlay:
        failure = _run_script(workspace, command, "", overlay).failure
        if has_early_exit(overlay) if failure else has_unfinished_source(overlay):
            return CheckResult(0.0, EARLY_EXIT_FEEDBACK)
    return CheckResult(0.0, f"The check {failure}.") if failure else CheckResult(1.0, "")


def _run_cases(check: Check, workspace: Workspace) -> CheckResult:
    """Score the fraction of `check.cases` that pass. The expected outputs never enter the sandbox."""
    pass_count, first_failure = 0, None
    for case in check.cases:
        result = _run_script(workspace, case.command or check.command, case.stdin)
        failure = result.failure or (None if _is_expected_output(result.output, case) else "printed a wrong output")
        pass_count += failure is None
        first_failure = first_failure or failure
        # An infinite loop then costs one timeout instead of one per case.
        if result.has_exceeded_limit:
            break
    summary = f"{pass_count} of {len(check.cases)} hidden cases passed."
    return CheckResult(pass_count / len(check.cases), f"{summary} In the first to fail, the command {first_failure}.")


def _run_script(workspace: Workspace, command: str | None, stdin: str, overlay: Overlay | None = None) -> CommandResult:
    return workspace.run_command(["bash", "-c", f"exec 2>/dev/null\n{command}"], stdin=stdin.encode(), overlay=overlay)


def _is_expected_output(output: bytes, case: Case) -> bool:
    """Return whether `output` equals `case.stdout`, ignoring trailing whitespace on each line and at the end."""
    expected_lines = case.stdout.encode().rstrip().split(b"\n")
    # Splitting millions of lines would hold the GIL and stall the event loop.
    output_lines = output.rstrip().split(b"\n", len(expected_lines))
    return [line.rstrip() for line in output_lines] == [line.rstrip() for line in expected_lines]
