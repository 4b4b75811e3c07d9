"""Resolution of the `--out` flag."""

import shlex
import sys
from pathlib import Path

from envs.errors import InputError
from envs.support.redaction import Redactor
from envs.support.storage import Location


def resolve_run_location(out: str | None, command: str) -> tuple[Location, str]:
    """Return the location of `out`, by default a new one for `command`, and the command line that resumes the run."""
    from rollout.run.directory import format_timestamp, resolve_output_location

    resume_arguments = ["rollout", *Redactor().redact_arguments(sys.argv[1:])]
    if out is None:
        out = f"runs/{command}-{format_timestamp()}"
        resume_arguments += ["--out", out]
    return resolve_output_location(out), shlex.join(resume_arguments)


def resolve_output_file(out: Path) -> Path:
    from rollout.run.directory import resolve_output_location

    if not isinstance(location := resolve_output_location(out), Path):
        raise InputError(f"--out must be a local file for this command, not a URI, got {location}.")
    return location
