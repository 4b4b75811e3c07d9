"""Progress output: a live status line on a terminal, and plain lines otherwise."""

import logging
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

_METRIC_FORMATS = {
    "reward": "reward {:.3f}",
    "teacher_kl": "teacher KL {:.3f}",
    "valid_rate": "valid {:4.0%}",
    "cut_rate": "trunc {:4.0%}",
    "branch_rate": "branch {:4.0%}",
    "signal_rate": "signal {:4.0%}",
    "tokens_per_second": "{:4,.0f} tokens/s",
    "cost": "cost {:,.4f}",
    "failed": "{} failed",
}
_SFT_METRIC_FORMATS = {"epoch": "epoch {:.2f}", "loss": "loss {:.4f}", "tokens_per_second": "{:4,.0f} tokens/s"}
_WARNING_INTERVAL_SECONDS = 30
_LOGGER_NAMES = ("envs", "rollout", "trainer")


class ProgressDisplay(logging.Handler):
    """A display of a run's metrics and log records on standard error."""

    def __init__(self, unit: str, resume_command: str = "", line_interval_seconds: float = 0) -> None:
        super().__init__()
        self._unit, self._resume_command, self._line_interval = unit, resume_command, line_interval_seconds
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner = Spinner("dots", "starting")
        self._live = Live(self._spinner, console=self._console, transient=True, refresh_per_second=4)
        self._first_report: tuple[int, float] | None = None
        self._printed_at = -float("inf")
        self._warned_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        for name in _LOGGER_NAMES:
            logger = logging.getLogger(name)
            logger.setLevel(logging.INFO)
            logger.addHandler(self)
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._live.stop()
        if error_type and self._first_report:
            self._print_resume_command()
        for name in _LOGGER_NAMES:
            logging.getLogger(name).removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`. Repeats of a warning are rate-limited, since one error can affect hundreds of episodes."""
        if (
            record.levelno < logging.WARNING
            or record.created - self._warned_at.get(record.msg, 0) > _WARNING_INTERVAL_SECONDS
        ):
            self._warned_at[record.msg] = record.created
            self._console.print(escape_control_characters(record.getMessage()))

    def report_progress(self, completed: int, total: int, metrics: dict[str, float]) -> None:
        now = time.monotonic()
        if self._first_report is None:
            self._first_report = completed, now
            self._print_resume_command()
        first_completed, first_time = self._first_report
        unit_count = completed - first_completed
        seconds_per_unit = (now - first_time) / unit_count if unit_count > 0 else metrics.get("step_seconds")
        eta = "?" if seconds_per_unit is None else timedelta(seconds=round(seconds_per_unit * (total - completed)))
        formats = _SFT_METRIC_FORMATS if "epoch" in metrics else _METRIC_FORMATS
        columns = [template.format(metrics[name]) for name, template in formats.items() if name in metrics]
        line = "  ".join([f"{self._unit} {completed:>{len(str(total))}}/{total}", *columns])
        self._spinner.text = Text(f"{completed / total:.0%} done, {eta} left")
        if now - self._printed_at >= self._line_interval or completed == total:
            self._console.print(line if self._console.is_terminal else f"{line}  {eta} left")
            self._printed_at = now

    def _print_resume_command(self) -> None:
        self._console.print(f"To resume: {self._resume_command}")


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that `text` from a file or an endpoint cannot control the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
