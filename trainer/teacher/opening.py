"""Creation of a run's teacher, which rejects an unsuitable one before any actor starts."""

from envs.support.storage import PathOrUri
from rollout.episode_runner import EpisodeRunner
from rollout.run.resume import TEACHER_KEY, read_resumed_manifest
from trainer.settings import TrainSettings, is_url
from trainer.teacher.base import Teacher, create_identity_error
from trainer.teacher.endpoint import EndpointTeacher
from trainer.teacher.local import open_local_teacher


def open_teacher(settings: TrainSettings, runner: EpisodeRunner, out: PathOrUri) -> Teacher | None:
    """Return the teacher of `settings`, if any. It must be that of the run in `out`, if that run has results."""
    name, manifest = settings.trainer.teacher, read_resumed_manifest(out)
    stored = manifest.get(TEACHER_KEY)
    if manifest and bool(stored) != bool(name):
        raise create_identity_error("it was removed" if stored else "it was added")
    if not name:
        return None
    if is_url(name):
        return EndpointTeacher(name, runner.tokenizer, runner.max_context, stored)
    return open_local_teacher(name, settings.policy, runner.tokenizer, runner.max_context, stored)
