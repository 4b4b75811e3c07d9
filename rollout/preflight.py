"""Construction of a run's `EpisodeRunner`, which reports invalid settings and tasks before any actor starts."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Literal

from envs.base import EnvironmentFactory
from envs.errors import InputError
from envs.messages import Message
from envs.mixture import ComponentTasks, prefix_label
from envs.task_files.setting import format_sources
from envs.tasks import Task
from rollout.episode_runner import EpisodeRunner
from rollout.mixture_runner import MixtureRunner
from rollout.policy.validation import (
    read_api_key,
    validate_endpoint_settings,
    validate_local_settings,
    validate_quantization,
)
from rollout.prompt_limit import check_prompt_estimate
from rollout.rendering.renderer import Renderer
from rollout.rewards.group_scorer import build_group_scorer
from rollout.sessions import describe_context_overflow
from rollout.settings import RolloutSettings

_DEFAULT_TEXT_TOKENS, _DEFAULT_REASONING_TOKENS = 1024, 4096

type Purpose = Literal["collection", "evaluation", "training", "distillation"]

log = logging.getLogger(__name__)


def build_episode_runner(
    settings: RolloutSettings,
    tasks: Iterable[Task] = (),
    *,
    purpose: Purpose = "collection",
    source: str = "",
) -> EpisodeRunner:
    """Validate the settings, the model and each of `tasks`, and return the runner of this run's episodes.

    `tasks` is iterated more than once, and errors name `source` as their origin. Evaluation and training need a reward
    for each task, and training and distillation need a model that the learner can load.
    """
    has_judge = settings.env.has_judge
    if not settings.env.mixture:
        return _build_component_runner(settings, tasks, purpose, source, has_judge=has_judge)
    settings.env.check_sources_hidden()  # The caller may have loaded each table's tasks separately.
    runners = {}
    for label, env in settings.env.components.items():
        with prefix_label(label):
            component = settings.replace_value("env", env), ComponentTasks(tasks, label)
            runners[label] = _build_component_runner(*component, purpose, source, has_judge=has_judge)
    return MixtureRunner.from_components(runners)


def _build_component_runner(
    settings: RolloutSettings, tasks: Iterable[Task], purpose: Purpose, source: str, *, has_judge: bool
) -> EpisodeRunner:
    factory = settings.env.spec.create_factory(tasks, settings.group_size)
    unscored_task = next((task for task in tasks if not factory.is_scored(task)), None)
    source = source or format_sources(settings.env.tasks) or "Tasks"
    runner_class: Callable[..., EpisodeRunner] = EpisodeRunner
    if factory.runs_agent:
        from rollout.proxy.runner import AgentEpisodeRunner  # Deferred, since it imports aiohttp's server.

        runner_class = partial(AgentEpisodeRunner, max_turns=settings.env.max_turns, model=settings.policy.model)
    make_runner = partial(
        runner_class,
        factory.make_env,
        seed=settings.seed,
        timeout=settings.env.timeout,
        reset_has_timeout=factory.reset_has_timeout,
        retry_needs_max_tokens=settings.env.spec.has_stateless_attempts,
        scorer=build_group_scorer(settings, tasks),
    )
    if unscored_task and purpose in ("evaluation", "training") and not settings.env.rewards:
        reason = f"{purpose} needs a reward, but the task has no gold or check"
        raise InputError(f"{source}: {unscored_task.task_id}: {reason}.")
    if unscored_task and not settings.env.rewards:
        log.info("Tasks with no gold or check, such as %s, are run unscored", unscored_task.task_id)
    if settings.policy.is_endpoint:
        read_api_key(settings.policy)  # Raises if the key is missing or malformed.
        validate_endpoint_settings(settings.policy)
        return make_runner(renderer=None, max_tokens=0, max_context=0)
    validate_local_settings(settings.policy, has_judge=has_judge)
    from rollout.model.loading import open_model  # Deferred, so that an endpoint run does not import `transformers`.

    renderer, model_context = open_model(settings.policy.resolve_model_path())
    validate_quantization(settings.policy.resolve_model_path(), is_training=purpose in ("training", "distillation"))
    max_context = min(settings.policy.max_context, model_context or settings.policy.max_context)
    if (max_tokens := settings.sampling.max_tokens or 0) >= max_context:
        limit = "policy.max_context" if max_context == settings.policy.max_context else "the model's context length"
        raise InputError(f"sampling.max_tokens must be below {limit} ({max_context}), got {max_tokens}.")
    if factory.tools and not renderer.tool_parser:
        log.info("The chat template has no supported tool format, so the system prompt describes the tools")
    if max_tokens:
        runner = make_runner(renderer, max_tokens, max_context, max_reserved_tokens=max_tokens)
    else:
        format_gold_answer = None if unscored_task else factory.format_gold_answer
        answer_tokens = settings.DEFAULT_ACTION_MAX_TOKENS if format_gold_answer else _DEFAULT_TEXT_TOKENS
        runner = make_runner(
            renderer,
            _DEFAULT_REASONING_TOKENS if renderer.supports_reasoning else answer_tokens,
            max_context,
            format_gold_answer=format_gold_answer,
            text_max_tokens=_DEFAULT_TEXT_TOKENS,
            max_reserved_tokens=max_context // 2,
        )
    if not settings.policy.reserves_max_tokens:
        runner = replace(runner, max_reserved_tokens=1)
    _validate_prompts(tasks, factory, settings.env.system_prompt, renderer, runner, source)
    return runner


def _validate_prompts(
    tasks: Iterable[Task],
    factory: EnvironmentFactory,
    system_prompt: str | None,
    renderer: Renderer,
    runner: EpisodeRunner,
    source: str,
) -> None:
    """Raise InputError if `renderer` rejects a prompt of `tasks`, or if the first completion would not fit after it."""
    max_context, max_tokens = runner.max_context, max(runner.max_tokens, runner.text_max_tokens)
    overhead = len(renderer.render_prompt([Message("system", "?"), Message("user", "?")], factory.tools))
    for task in tasks:
        task_system_prompt = factory.get_default_system_prompt(task) if system_prompt is None else system_prompt
        messages = task.build_prompt_messages(task_system_prompt)
        # A token has at least one byte, so the byte count bounds the token count and most prompts need no tokenizing.
        byte_count = sum(len(message.content.encode()) + 2 for message in messages)
        if not task.history and overhead + byte_count + max_tokens < max_context:
            continue
        check_prompt_estimate(task, renderer.encode, max_context, source)
        try:
            token_count = len(renderer.render_prompt(messages, factory.tools))
        except InputError as error:
            raise InputError(f"{source}: {task.task_id}: {error}") from None
        if token_count + (reserved_tokens := runner.get_reserved_tokens(task)) > max_context:
            reason = describe_context_overflow(token_count, max_context, reserved_tokens)
            raise InputError(f"{source}: {task.task_id}: {reason}.")
