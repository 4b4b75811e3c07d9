"""The entry point: command registration, and the mapping from errors to exit codes."""

import os
import signal
import sys

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError, UnusedCliTokensError
from pydantic import ValidationError

from envs.errors import InputError, RolloutError
from envs.support.redaction import Redactor, mask_secrets
from envs.support.signals import Terminated, raise_on_sigterm
from rollout.runtime import raise_gc_threshold
from rollout_cli.commands import (
    bench,
    collect,
    compare,
    evaluate,
    export,
    grade,
    serve,
    serve_env,
    sft,
    tasks,
    train,
    view,
)
from rollout_cli.config import describe_foreign_argument, format_settings_error
from rollout_cli.progress import escape_control_characters

app = App(
    name="rollout",
    help="Multi-attempt rollouts on Ray and vLLM, streamed into GRPO.",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(bench.bench)
app.command(collect.collect)
app.command(compare.compare)
app.command(evaluate.evaluate, name="eval")
app.command(export.export)
app.command(grade.grade)
app.command(serve.serve)
app.command(serve_env.serve_env)
app.command(sft.sft)
app.command(tasks.tasks)
app.command(train.train)
app.command(view.view)


def main() -> None:
    raise_gc_threshold()
    try:
        with raise_on_sigterm():
            app(exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        _exit_with_error(_format_usage_error(error), 2)
    except InputError as error:
        _exit_with_error(str(error), 2)
    except RolloutError as error:
        _exit_with_error(str(error), 1)
    except BrokenPipeError:  # As with `| head`. Redirect stdout, or the flush at exit raises the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)
    except KeyboardInterrupt as interrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT))


def _format_usage_error(error: CycloptsError) -> str:
    if isinstance(cause := error.__cause__, ValidationError):
        return format_settings_error(cause)
    arguments = []
    if isinstance(error, UnknownOptionError):
        arguments = [error.token.keyword or error.token.value]
    elif isinstance(error, UnusedCliTokensError):
        arguments = error.unused_tokens or []
    flags = error.app.assemble_argument_collection() if error.app is not None else ()
    takes_settings = "--policy.model" in flags and "--epochs" not in flags  # The equivalents are not those of `sft`.
    return next(filter(None, map(describe_foreign_argument, arguments if takes_settings else ())), str(error))


def _exit_with_error(message: str, exit_code: int) -> None:
    redactor = Redactor()
    redactor.redact_arguments(sys.argv[1:])
    print(f"Error: {escape_control_characters(mask_secrets(message, redactor.secrets))}", file=sys.stderr)
    sys.exit(exit_code)
