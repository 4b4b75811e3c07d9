"""The fine-tuning loop. It needs no journal: after a crash, the steps since the last checkpoint are repeated."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import Any

from envs.errors import InputError
from envs.support.signals import defer_interrupts
from envs.support.storage import PathOrUri, append_file, read_json_lines, write_file
from rollout.cluster.connection import connect_to_ray
from rollout.collect import ProgressCallback
from rollout.defaults import count_parameters
from rollout.dump.rows import encode_json_lines
from rollout.evaluation.overlap import TRAINING_DIGESTS_KEY, read_training_digests
from rollout.model.loading import open_model
from rollout.policy.validation import validate_quantization
from rollout.run.directory import Run, open_run
from rollout.run.resume import DATA_DIGEST_KEY
from trainer.checkpoint import read_latest_state
from trainer.evaluation import is_evaluation_scheduled
from trainer.learner.placement import place_learner
from trainer.learner.worker_group import LearnerGroup
from trainer.learning_rate import compute_learning_rate
from trainer.losses.supervised import SupervisedLoss
from trainer.restarts import run_with_restarts, save_on_stop
from trainer.sft.batches import BatchSampler
from trainer.sft.defaults import resolve_max_context, resolve_micro_batch, resolve_schedule
from trainer.sft.examples import Example, hash_examples, load_examples
from trainer.sft.settings import SftSettings
from trainer.state import TrainState
from trainer.trackers import LogFunction, open_trackers, prefix_eval_metrics, require_trackers

_METRICS_FILE, _EVALUATIONS_FILE = "metrics.jsonl", "eval.jsonl"

log = logging.getLogger(__name__)


def fine_tune(settings: SftSettings, out: PathOrUri, report: ProgressCallback = lambda *_: None) -> None:
    """Fine-tune `settings.policy.model` on `settings.data`, resuming the run in `out` if there is one.

    The result is in `out/model`. `report` receives each step, the last step and the step's metrics.
    """
    if not settings.data:
        raise InputError("data is not set. Set --data to a file of conversations, or to a run's directory.")
    require_trackers(settings.trackers)
    settings = settings.select_applicable()
    renderer, model_context = open_model(policy := settings.policy.resolve_model_path())
    validate_quantization(policy, is_training=True)
    parameter_count = count_parameters(policy)
    settings = resolve_max_context(settings, parameter_count, model_context)
    training, held_out = load_examples(settings, renderer)
    settings = resolve_schedule(settings, out, parameter_count, len(training))
    digests = read_training_digests(policy.model).union(*(example.problem_digests for example in training))
    extra_keys = {TRAINING_DIGESTS_KEY: sorted(digests), DATA_DIGEST_KEY: hash_examples(training)}
    with open_run(out, "sft", settings, [], extra_keys) as run:
        loop = SftLoop(run, settings, training, held_out, renderer.tokenizer, report)
        with open_trackers(settings.trackers, run, loop.restore_progress()) as log_metrics:
            if loop.is_finished:
                return
            with connect_to_ray():
                placement = place_learner(settings.trainer.ranks)
                settings = resolve_micro_batch(settings, parameter_count, has_gpus=bool(placement.gpus))
                with closing(LearnerGroup(placement, settings, run, SupervisedLoss())) as learner:
                    loop.run_with_recovery(learner, log_metrics)


class SftLoop:
    def __init__(
        self,
        run: Run,
        settings: SftSettings,
        training: Sequence[Example],
        held_out: Sequence[Example],
        tokenizer: Any,
        report: ProgressCallback,
    ) -> None:
        assert settings.batch_size, "resolve_schedule sets batch_size"
        self._run, self._settings, self._tokenizer, self._report = run, settings, tokenizer, report
        self._training, self._batch_size = training, settings.batch_size
        self._held_out = sorted(held_out, key=lambda example: example.tokens.tobytes())  # Adjacent ones share prefixes.
        self._sampler = BatchSampler([example.prefix_key for example in training], settings.batch_size, settings.seed)
        self._step = self._saved_step = 0
        self._evaluated_step: int | None = None
        log.info(
            "%d conversations (%d trained tokens), %d held out: %d steps of %d (%.3g epochs), learning rate %.3g",
            *(len(training), sum(example.loss_mask.sum() for example in training), len(held_out), settings.steps),
            *(settings.batch_size, settings.steps / self._sampler.steps_per_epoch, settings.trainer.learning_rate),
        )

    @property
    def is_finished(self) -> bool:
        return self._saved_step >= self._settings.steps and not self._is_evaluation_due

    @property
    def _is_evaluation_due(self) -> bool:
        is_scheduled = is_evaluation_scheduled(self._settings, self._step)
        return is_scheduled and bool(self._held_out) and self._evaluated_step != self._step

    def restore_progress(self) -> list[Any]:
        """Go back to the last checkpoint, delete later metrics, and return the others as the trackers take them."""
        self._step = self._saved_step = read_latest_state(self._run.path).step
        if self._step:
            log.info("%d of %d steps are already finished", self._step, self._settings.steps)
        metrics, evaluations = map(self._truncate_records, (_METRICS_FILE, _EVALUATIONS_FILE))
        self._evaluated_step = evaluations[-1]["step"] if evaluations else None
        return [*metrics, *map(prefix_eval_metrics, evaluations)]

    def run_with_recovery(self, learner: LearnerGroup, log_metrics: LogFunction) -> None:
        """Run the remaining steps, from the last checkpoint again after each failure of `learner`."""

        def restore_and_run() -> None:
            with save_on_stop(partial(self._save_checkpoint, learner)):
                learner.load_checkpoint(TrainState(self._step, self._step))
                self._run_steps(learner, log_metrics)

        run_with_restarts(learner, restore_and_run, lambda: self._step, self.restore_progress)

    def _run_steps(self, learner: LearnerGroup, log_metrics: LogFunction) -> None:
        while True:
            if self._is_evaluation_due:
                log_metrics(prefix_eval_metrics(self._run_evaluation(learner)))
            if self._step >= self._settings.steps:
                return self._save_checkpoint(learner)
            if self._step % self._settings.trainer.checkpoint_every == 0:
                self._save_checkpoint(learner)
            log_metrics(metrics := self._run_step(learner))
            self._report(self._step, self._settings.steps, metrics)

    def _run_step(self, learner: LearnerGroup) -> dict[str, float]:
        step, start_time = self._step + 1, time.monotonic()
        samples = [self._training[index].build_sample() for index in self._sampler.get_indices(step)]
        trained_tokens, tokens = sum(len(item.positions) for item in samples), sum(len(item.tokens) for item in samples)
        learning_rate = compute_learning_rate(self._settings.trainer, step, self._settings.steps)
        with defer_interrupts():
            metrics = {"step": step, "epoch": step / self._sampler.steps_per_epoch}
            metrics |= learner.train_step(samples, trained_tokens, learning_rate)
            seconds = time.monotonic() - start_time
            metrics |= {"tokens": tokens, "trained_tokens": trained_tokens}
            metrics |= {"step_seconds": seconds, "tokens_per_second": tokens / seconds}
            self._append_record(_METRICS_FILE, metrics)
            self._step = step
        return metrics

    def _run_evaluation(self, learner: LearnerGroup) -> dict[str, float]:
        batches = batched(self._held_out, self._batch_size)
        loss_sum = sum(learner.compute_loss_sum([example.build_sample() for example in batch]) for batch in batches)
        record = {"step": self._step, "loss": loss_sum / sum(int(item.loss_mask.sum()) for item in self._held_out)}
        self._append_record(_EVALUATIONS_FILE, record)
        self._evaluated_step = self._step
        log.info("Held-out loss at step %d: %.4f", self._step, record["loss"])
        return record

    def _save_checkpoint(self, learner: LearnerGroup) -> None:
        if self._step > self._saved_step:
            with defer_interrupts():
                learner.save_checkpoint(self._tokenizer, TrainState(self._step, self._step))
                self._saved_step = self._step

    def _append_record(self, file_name: str, record: dict[str, float]) -> None:
        self._run.check_fencing_token()
        append_file(self._run.path / file_name, encode_json_lines(record))

    def _truncate_records(self, file_name: str) -> list[Any]:
        """Keep only the records up to the last checkpoint in `file_name`, and return them."""
        records = read_json_lines(path := self._run.path / file_name, allow_partial_line=True)
        records = [record for record in records if self._step and record["step"] <= self._step]
        if path.exists():
            write_file(path, encode_json_lines(*records))
        return records
