"""The driver's cost accounting: persistence in `cost.json`, and admission control for new episodes."""

import json
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from envs.support.storage import report_corruption, write_json
from rollout.cost_limit import CostLimit
from rollout.run.directory import Run
from rollout.service import RolloutService

_SAVE_INTERVAL_SECONDS = 2

log = logging.getLogger(__name__)


class CostTracker:
    def __init__(self, run: Run, stored_rows_cost: float) -> None:
        """Resume from `stored_rows_cost` or `cost.json`, which also counts episodes that were never stored."""
        self._path = run.path / "cost.json"
        with report_corruption(self._path):
            self._saved_cost = float(json.loads(self._path.read_bytes())["spent"]) if self._path.exists() else 0.0
        self._finished_cost = self._initial_cost = max(self._saved_cost, stored_rows_cost)
        self._episode_count = 0
        self.limit = CostLimit(run.settings.policy.max_cost, self._initial_cost)

    def get_episode_allowance(self) -> int:
        """Return how many episodes may be running, so that the limit interrupts few that are already partly billed."""
        if self.limit.max_cost is None:
            return sys.maxsize
        if self.limit.is_reached:
            return 0
        mean_cost = (self._finished_cost - self._initial_cost) / self._episode_count if self._episode_count else 0
        affordable_count = int((self.limit.max_cost - self._finished_cost) / mean_cost) if mean_cost else sys.maxsize
        # The mean of few episodes is noisy, so concurrency is at most 4 times the sample size.
        return max(1, min(affordable_count, 4 * self._episode_count))

    def record_episode_cost(self, cost: float) -> None:
        self._finished_cost += cost
        self._episode_count += 1
        self.limit.spent = max(self.limit.spent, self._finished_cost)

    def sync_cost(self, service: RolloutService) -> None:
        """Read the costs of the endpoint client and the judges, pass them to `service`, and save their total."""
        judge_cost = service.sync_judge_cost()
        service.spent = max(service.spent, self.limit.spent - judge_cost)
        if status := service.get_endpoint_status():
            service.spent = max(service.spent, status.spent)
            if status.last_error:
                log.warning("Retrying at the endpoint: %s", status.last_error)
        self.limit.spent = spent = service.spent + judge_cost
        if spent != self._saved_cost:
            write_json(self._path, {"spent": spent})
            self._saved_cost = spent


@contextmanager
def track_judge_cost(run: Run, service: RolloutService) -> Iterator[None]:
    """Count the stored cost of the training `run` towards the limit, and save its total periodically in the block."""
    if not run.settings.env.has_judge:
        yield
        return
    tracker, is_stopped = CostTracker(run, 0.0), threading.Event()

    def save_periodically() -> None:
        while not is_stopped.wait(_SAVE_INTERVAL_SECONDS):
            tracker.sync_cost(service)

    service.spent = tracker.limit.spent
    tracker.sync_cost(service)
    (thread := threading.Thread(target=save_periodically, daemon=True)).start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()
        tracker.sync_cost(service)
