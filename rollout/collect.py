"""Collection: running every task and writing the episodes to a dump."""

import logging
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from envs.errors import CostLimitError, EpisodeError, RolloutError
from envs.support.storage import PathOrUri
from envs.tasks import Task
from rollout.cost_tracker import CostTracker
from rollout.defaults import resolve_sampling_defaults
from rollout.dump.failures import FailureLog
from rollout.dump.writer import DumpWriter
from rollout.episode_runner import EpisodeRunner
from rollout.metrics import RolloutMetrics
from rollout.preflight import build_episode_runner
from rollout.prompt_limit import reject_oversized_prompts
from rollout.run.directory import Run, open_run
from rollout.run.resume import restore_stored_defaults
from rollout.service import RolloutService
from rollout.settings import RolloutSettings
from rollout.types import Group, GroupSpec

ProgressCallback = Callable[[int, int, dict[str, float]], None]
"""A callback that receives the completed count, the total count and the latest metrics."""
type TaskSource = Sequence[Task] | TaskSpool

_CONSUMER_ID = "collection"

log = logging.getLogger(__name__)


def collect(settings: RolloutSettings, out: PathOrUri, report: ProgressCallback = lambda *_: None) -> None:
    """Run `settings.group_size` episodes of each task, skipping those already in the dump in `out`."""
    settings = restore_stored_defaults(settings, out)
    with closing(TaskSpool(settings.env.stream_tasks())) as tasks:
        reject_oversized_prompts(settings, tasks)
        settings = resolve_sampling_defaults(settings, out)
        with open_collection(settings, tasks, build_episode_runner(settings, tasks), out, report) as collection:
            collection.check_complete()


@contextmanager
def open_collection(
    settings: RolloutSettings, tasks: TaskSource, runner: EpisodeRunner, out: PathOrUri, report: ProgressCallback
) -> Iterator["Collection"]:
    """Run the episodes of `tasks` that are missing from `out`, and yield the collection with `out` still locked."""
    with open_run(out, "collect", settings, tasks) as run:
        collection = Collection(run, tasks, runner, report)
        if collection.stored_count:
            log.info("%d of %d episodes are already stored", collection.stored_count, collection.episode_count)
        if collection.stored_count < collection.episode_count and not collection.cost_limit.is_reached:
            with RolloutService(settings, runner=runner, spent=collection.cost_limit.spent) as service:
                collection.run_episodes(service)
        yield collection


class Collection:
    """A dump in progress.

    Episodes run and are stored singly, so none waits for or fails with others of its group, unless a reward function
    takes the whole group.
    """

    def __init__(
        self, run: Run, tasks: TaskSource, runner: EpisodeRunner, report: ProgressCallback = lambda *_: None
    ) -> None:
        self.run, self._tasks, self._runner, self._report = run, tasks, runner, report
        self._group_size = run.settings.group_size
        self.episode_count = len(tasks) * self._group_size
        self._writer = DumpWriter(run, self.episode_count, runner.tokenizer)
        self.stored_count = self._writer.totals.row_count
        self._failures = FailureLog(run, self._writer.is_stored)
        self._failures.write_records()
        self._cost_tracker = CostTracker(run, self._writer.totals.usage["cost"])
        self.cost_limit = self._cost_tracker.limit
        self._metrics = RolloutMetrics(run.settings.env.has_attempts_by_label)

    def run_episodes(self, service: RolloutService, on_idle: Callable[[], object] = lambda: None) -> None:
        """Run the missing episodes on `service`, which may be shared. Call `on_idle` after each empty poll."""
        self._writer.backend = service.placement.backend
        service.dispatcher.agent_verifier.verified_labels.update(self._writer.totals.verified_labels)
        missing_specs, running_count, start_time = self._iter_missing_specs(), 0, time.monotonic()
        try:
            while True:
                episode_limit, specs = min(service.concurrency, self._cost_tracker.get_episode_allowance()), []
                while running_count < episode_limit and (spec := next(missing_specs, None)):
                    specs.append(spec)
                    running_count += spec.size
                service.dispatcher.submit_specs(specs)
                if not running_count:
                    return
                if not (outcomes := service.dispatcher.take_results(running_count, 0.5, _CONSUMER_ID)):
                    on_idle()
                running_count -= sum(spec.size for spec, _ in outcomes)
                # Errors come last, so that finished episodes are stored even if an error ends the run.
                for spec, outcome in sorted(outcomes, key=lambda pair: isinstance(pair[1], Exception)):
                    self._record_outcome(spec, outcome, service)
                if self._writer.is_commit_due:
                    self._commit_results(service)
                if any(isinstance(outcome, Group) for _, outcome in outcomes):
                    self._report(
                        self.stored_count, self.episode_count, self._compute_metrics(time.monotonic() - start_time)
                    )
        finally:
            self._commit_results(service)
            service.dispatcher.cancel_consumer(_CONSUMER_ID)

    def check_complete(self) -> None:
        """Raise an error with the cause if any episode is missing."""
        if (missing_count := self.episode_count - self.stored_count) > 0:
            self.cost_limit.raise_if_reached()
            raise RolloutError(
                f"{missing_count} of {self.episode_count} episodes failed; see {self._failures.path}. "
                f"Rerun the command to retry them. Last error: {self._failures.last_error}"
            )

    def _iter_missing_specs(self) -> Iterator[GroupSpec]:
        """Yield a spec for each missing episode or group. Earlier failures come last, so they cannot block the rest."""
        failed_numbers, temperature = set(self._failures.records), self.run.settings.sampling.temperature
        for is_retry in (False, True) if failed_numbers else (False,):
            for task in self._tasks:
                offset = self.run.task_numbers[task.task_id] * self._group_size
                size = self._group_size if self._runner.get_component(task.label).scorer.needs_whole_groups else 1
                for index in range(0, self._group_size, size):
                    numbers = self._list_missing_numbers(offset + index, size)
                    if numbers and (numbers[0] in failed_numbers) == is_retry:
                        yield GroupSpec(task.task_id, task, size, index, _CONSUMER_ID, temperature)

    def _list_missing_numbers(self, first_number: int, count: int) -> list[int]:
        """Return those of the `count` episode numbers from `first_number` that had no row at the start."""
        return [number for number in range(first_number, first_number + count) if not self._writer.is_stored[number]]

    def _record_outcome(self, spec: GroupSpec, outcome: Group | Exception, service: RolloutService) -> None:
        task_number = self.run.task_numbers[spec.id]
        episode_numbers = self._list_missing_numbers(task_number * self._group_size + spec.first_index, spec.size)
        if isinstance(outcome, Group):
            self._writer.add_group(outcome, task_number)
            for number in episode_numbers:
                self._failures.record_success(number)
            self._metrics.add_groups([outcome])
            for episode in outcome.episodes:
                self._cost_tracker.record_episode_cost(sum(turn.cost for turn in episode.turns))
            self.stored_count += len(episode_numbers)
        elif isinstance(outcome, EpisodeError):
            for number in episode_numbers:
                self._failures.record_failure(number, spec.id, outcome)
            self._failures.check_failure_streak()
        elif not isinstance(outcome, CostLimitError):
            raise outcome
        elif not self.cost_limit.is_reached:
            self._cost_tracker.sync_cost(service)

    def _commit_results(self, service: RolloutService) -> None:
        self._writer.commit_shard()
        self._failures.write_records()
        self._cost_tracker.sync_cost(service)

    def _compute_metrics(self, seconds: float) -> dict[str, float]:
        metrics = self._metrics.compute_means() | {"tokens_per_second": self._metrics.sampled_tokens / seconds}
        optional_metrics = {"cost": self.cost_limit.spent, "failed": len(self._failures.records)}
        return metrics | {name: value for name, value in optional_metrics.items() if value}


class TaskSpool:
    """A snapshot of `tasks` that can be iterated repeatedly, with one active iterator at a time.

    It is stored in a temporary file, so that a collection's memory use does not grow with the tasks' text.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._count = 0
        for task in tasks:
            pickle.dump(task, self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Task]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()
