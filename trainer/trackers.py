"""Experiment trackers: TensorBoard and Weights & Biases."""

import importlib.util
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from envs.errors import InputError
from envs.support.storage import append_file, list_directory, write_file
from rollout.run.directory import Run
from rollout.run.manifest import read_manifest
from rollout.types import derive_seed

type MetricsRecord = Mapping[str, Any]
"""Metric values by name, including `step`."""
type LogFunction = Callable[[MetricsRecord], None]


def require_trackers(names: Iterable[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"trackers: {name} is not installed. Install this package's `{name}` extra.")


def prefix_eval_metrics(record: MetricsRecord) -> MetricsRecord:
    return {name if name == "step" else f"eval/{name}": value for name, value in record.items() if value is not None}


@contextmanager
def open_trackers(names: Iterable[str], run: Run, history: Sequence[MetricsRecord]) -> Iterator[LogFunction]:
    """Yield a function that logs to the trackers `names`. They get `history` first, so one can be added on resume."""
    history = sorted(history, key=lambda record: record["step"])
    with ExitStack() as stack:
        log_functions = [stack.enter_context(_TRACKER_FACTORIES[name](run, history)) for name in dict.fromkeys(names)]

        def log_metrics(record: MetricsRecord) -> None:
            for log_function in log_functions:
                log_function(record)

        yield log_metrics


@contextmanager
def _open_tensorboard(run: Run, history: Sequence[MetricsRecord]) -> Iterator[LogFunction]:
    """Replace the event file of `run`, whose storage may be remote, with one that holds exactly `history`."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def build_event(record: MetricsRecord) -> Any:
        values = [{"tag": name, "simple_value": value} for name, value in record.items() if name != "step"]
        return Event(wall_time=time.time(), step=record["step"], summary={"value": values})

    def encode_events(*events: Any) -> bytes:
        writer = RecordWriter(buffer := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        return buffer.getvalue()

    old_paths = [path for path in list_directory(run.path / "tensorboard") if path.name.endswith(".rollout")]
    event_path = run.path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.rollout"
    header = Event(wall_time=time.time(), file_version="brain.Event:2")
    write_file(event_path, encode_events(header, *map(build_event, history)))
    for path in old_paths:
        path.unlink()
    yield lambda record: append_file(event_path, encode_events(build_event(record)))


@contextmanager
def _open_wandb(run: Run, history: Sequence[MetricsRecord]) -> Iterator[LogFunction]:
    """Send only the settings of `run` and its metrics. A resumed run continues the same W&B run."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    options = wandb.Settings(console="off", disable_git=True, save_code=False, x_disable_meta=True, quiet=True)
    try:
        wandb_run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rollout-service"),
            name=os.environ.get("WANDB_NAME", run.path.name),
            id=f"{derive_seed(run.id, run.path.name):x}",
            resume="allow",
            dir=run.path if isinstance(run.path, Path) else tempfile.gettempdir(),
            settings=options,
        )
    except wandb.Error as error:
        raise InputError(f"trackers: wandb.init failed: {error}") from error
    with wandb_run:
        wandb_run.config.update(read_manifest(run.path)["settings"], allow_val_change=True)
        wandb_run.define_metric("*", step_metric="step")
        last_logged_step = wandb_run.summary.get("step", -1)
        for record in history:
            if record["step"] > last_logged_step:
                wandb_run.log(dict(record))
        yield lambda record: wandb_run.log(dict(record))


_TRACKER_FACTORIES = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}
