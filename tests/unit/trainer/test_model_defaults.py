"""The defaults that depend on the model. A large model here is a real config without its weights."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import transformers
from learners import make_learner
from token_episodes import END, SPEC, load_trl_renderer, run_episode

from envs.errors import EpisodeError, InputError
from envs.support.storage import write_file
from rollout.defaults import resolve_sampling_defaults
from rollout.preflight import build_episode_runner
from rollout.run.directory import open_run
from rollout.run.resume import restore_stored_defaults
from rollout.settings import RolloutSettings
from rollout.types import StopReason
from rollout_cli.config import load_settings
from rollout_cli.main import app
from trainer.defaults import resolve_training_defaults
from trainer.settings import TrainSettings

TASKS = tiny.make_tasks(2)
QWEN_1_5B = {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


@pytest.fixture
def save_large_model(tmp_path, tiny_model):
    def save_config(template="qwen2_5", context_length=32768):
        directory = tmp_path / "model"
        transformers.Qwen2Config(**QWEN_1_5B, max_position_embeddings=context_length).save_pretrained(directory)
        load_trl_renderer(template).tokenizer.save_pretrained(directory)
        shutil.copy(Path(tiny_model, "model.safetensors"), directory)
        return str(directory)

    return save_config


def get_sampling_values(settings):
    return settings.sampling.temperature, settings.sampling.max_tokens, settings.policy.max_context


def get_batch_values(settings):
    return settings.steps, settings.group_size, settings.trainer.groups_per_step


def store_run(out, settings):
    with open_run(out, "train", settings, TASKS):
        write_file(out / "data" / "shard", b"")


def test_large_model_gets_usual_values_which_are_logged_once(save_large_model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rollout")
    flags = app.parse_args(["train", "--policy.model", save_large_model()])[1].arguments["flags"]
    settings = resolve_training_defaults(load_settings(TrainSettings, None, flags), tmp_path / "run")
    assert (get_batch_values(settings), get_sampling_values(settings)) == ((500, 8, 32), (1, 2048, 14336))
    runner = build_episode_runner(settings, TASKS, purpose="training")
    assert (runner.max_tokens, runner.max_context) == (2048, 14336)
    assert caplog.messages == [
        "Defaults for this run of a 1.5B model: steps = 500, group_size = 8, trainer.groups_per_step = 32, "
        "sampling.temperature = 1, sampling.max_tokens = 2048, policy.max_context = 14336, "
        "trainer.retry = always, trainer.learning_rate = 4.37e-06"
    ]


@pytest.mark.parametrize(
    ("template", "context_length", "policy", "sampling", "expected"),
    [
        ("qwen3", 40960, {}, {}, (1, 8192, 32768)),
        ("qwen3", 40960, {"template_args": {"enable_thinking": False}}, {}, (1, 2048, 14336)),
        ("qwen3", 4096, {}, {}, (1, 2048, 4096)),
        ("qwen3", 40960, {"max_context": 8192}, {"temperature": 0.7}, (0.7, 4096, 8192)),
        ("qwen2_5", 32768, {}, {"max_tokens": 20000}, (1, 20000, 32768)),
        ("qwen3", 40960, {"backend": "scripted"}, {}, (0.7, None, 8192)),
    ],
)
def test_token_limits_fit_model_and_explicit_values(
    save_large_model, tmp_path, template, context_length, policy, sampling, expected
):
    settings = RolloutSettings(policy={"model": save_large_model(template, context_length)} | policy, sampling=sampling)
    assert get_sampling_values(resolve_sampling_defaults(settings, tmp_path / "run")) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"group_size": 12}, (500, 12, 22)), ({"steps": 54, "trainer": {"groups_per_step": 4}}, (54, 8, 4))],
)
def test_explicit_value_applies_even_if_it_equals_field_default(save_large_model, tmp_path, options, expected):
    settings = TrainSettings(policy={"model": save_large_model()}, **options)
    assert get_batch_values(resolve_training_defaults(settings, tmp_path / "run")) == expected


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_small_model_gets_only_the_learners_default_rate_and_retry_defaults(tiny_model, tmp_path, lora_rank):
    settings = TrainSettings(policy={"model": tiny_model, "lora_rank": lora_rank})
    expected = settings.replace_value(
        "trainer.learning_rate", make_learner(lora_rank=lora_rank).optimizer.defaults["lr"]
    )
    for name, value in {"trainer.retry": "never", "group_size": 24}.items():
        expected = expected.replace_value(name, value)
    assert resolve_training_defaults(settings, tmp_path).model_dump() == expected.model_dump()


def test_run_of_former_release_resumes_with_its_values(save_large_model, tmp_path):
    settings, out = TrainSettings(policy={"model": save_large_model()}), tmp_path / "run"
    store_run(out, settings)
    manifest = json.loads((out / "run.json").read_text())
    for name in ("warmup_steps", "schedule", "mask_truncated", "keep_checkpoints"):
        del manifest["settings"]["trainer"][name]
    (out / "run.json").write_text(json.dumps(manifest))
    for _ in range(2):  # The first resume rewrites the manifest.
        store_run(out, resumed := resolve_training_defaults(settings, out))
        assert (get_batch_values(resumed), get_sampling_values(resumed)) == ((54, 12, 4), (0.7, None, 8192))
        assert resumed.trainer.learning_rate == 5e-5 * (135e6 / 1_543_714_304)
    with pytest.raises(InputError, match="group_size was 12, and is now 8"):
        store_run(out, resolve_training_defaults(settings.replace_value("group_size", 8), out))


def test_resumed_run_keeps_omitted_schedule_and_checkpoint_count(tiny_model, tmp_path):
    options = {"learning_rate": 1e-3, "warmup_steps": 2, "schedule": "cosine", "keep_checkpoints": 3}
    store_run(tmp_path, stored := TrainSettings(policy={"model": tiny_model}, trainer=options, eval={"temperature": 0}))
    settings = TrainSettings(policy={"model": tiny_model}, trainer={"warmup_steps": 0})
    store_run(tmp_path, resumed := resolve_training_defaults(settings, tmp_path))
    assert resumed.model_dump() == stored.replace_value("trainer.warmup_steps", 0).model_dump()


@pytest.mark.parametrize(("missing_tokens", "turn_count"), [(0, 2), (1, 1)])
def test_retry_starts_only_with_all_of_max_tokens(tiny_model, missing_tokens, turn_count):
    runner = build_episode_runner(RolloutSettings(policy={"model": tiny_model}, sampling={"max_tokens": 60}))
    completions = [tiny.format_action(71) + END]
    max_context = run_episode(completions, runner)[0].turns[1].start + 60 - missing_tokens
    episode, requests = run_episode(completions, replace(runner, max_context=max_context))
    assert [request.max_tokens for request in requests] == [60] * turn_count
    assert ([turn.reward for turn in episode.turns], episode.stop_reason) == ([0] * turn_count, StopReason.MAX_CONTEXT)


@pytest.mark.parametrize(("max_tokens", "expected_tokens"), [(1100, 1100), (None, 128)])
def test_prompt_that_leaves_part_of_max_tokens_is_rejected(tiny_model, max_tokens, expected_tokens):
    settings = RolloutSettings(policy={"model": tiny_model}, sampling={"max_tokens": max_tokens})
    runner = build_episode_runner(settings)
    padding = "x" * (runner.max_context - expected_tokens - run_episode([END], runner)[0].turns[0].start)
    longest, too_long = (replace(SPEC.task, prompt=SPEC.task.prompt + text) for text in (padding, padding + "x"))
    _, [request] = run_episode([END], build_episode_runner(settings, [longest]), SPEC._replace(task=longest))
    assert request.max_tokens == expected_tokens
    message = f"a completion of {expected_tokens} does not fit .* at most {expected_tokens - 1},"
    with pytest.raises(InputError, match=message):
        build_episode_runner(settings, [too_long])
    with pytest.raises(EpisodeError, match=message):  # As for a task that is submitted later.
        run_episode([END], runner, SPEC._replace(task=too_long))


def get_retry_values(settings):
    return settings.trainer.retry, settings.group_size


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("never", 24)),
        ({"group_size": 6}, ("never", 6)),
        ({"trainer": {"retry": "always"}}, ("always", 12)),
        ({"env": {"attempts": 3}}, ("always", 12)),
        ({"env": {"attempts": 3, "mixture": [{"label": "a"}]}}, ("always", 12)),
        ({"env": {"mixture": [{"label": "a"}, {"label": "b", "attempts": 2}]}}, ("always", 12)),
        ({"env": {"attempts": 3}, "trainer": {"retry": "never"}}, ("never", 24)),
        ({"trainer": {"credit": "episode"}}, (None, 12)),
        ({"env": {"attempts": 1}}, (None, 12)),
        ({"env": {"name": "coding"}}, (None, 12)),
    ],
)
def test_retry_defaults_apply_to_independent_attempts_and_persist(options, expected, tiny_model, tmp_path):
    settings = resolve_training_defaults(TrainSettings(policy={"model": tiny_model}, **options), tmp_path)
    assert get_retry_values(settings) == expected
    store_run(tmp_path, settings)
    resumed_settings = TrainSettings(policy={"model": tiny_model}, env=options.get("env", {}))
    assert get_retry_values(resolve_training_defaults(resumed_settings, tmp_path)) == expected


@pytest.mark.parametrize(
    ("rows", "grader", "expected"),
    [
        ([{"prompt": "1 + 1?", "gold": "2"}], None, 24),
        ([{"prompt": "Write."}], lambda reply: 0, 24),
        ([{"prompt": "Write."}], None, 12),
    ],
)
def test_group_size_is_doubled_only_for_tasks_that_can_retry(rows, grader, expected, tiny_model, tmp_path):
    env = {"tasks": rows, "grader": grader, "rewards": [{"function": "length"}]}
    settings = TrainSettings(policy={"model": tiny_model}, env=env)
    assert resolve_training_defaults(settings, tmp_path, settings.env.load_tasks()).group_size == expected


def test_run_of_earlier_release_resumes_with_its_group_size_and_all_retries(tiny_model, tmp_path):
    settings = TrainSettings(policy={"model": tiny_model})
    store_run(tmp_path, settings)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["settings"]["trainer"]["retry"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    settings = resolve_training_defaults(settings, tmp_path)
    assert get_retry_values(settings) == (None, 12)
    store_run(tmp_path, settings)


def test_run_of_earlier_release_resumes_with_prompt_that_leaves_fewer_than_max_tokens(tiny_model, tmp_path):
    settings = TrainSettings(policy={"model": tiny_model, "max_context": 300}, sampling={"max_tokens": 290})
    store_run(tmp_path, settings)
    with pytest.raises(InputError, match="the prompt has"):
        build_episode_runner(restore_stored_defaults(settings, tmp_path), TASKS)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["reserves_max_tokens"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    for _ in range(2):
        resumed_settings = restore_stored_defaults(settings, tmp_path)
        assert build_episode_runner(resumed_settings, TASKS).get_reserved_tokens(TASKS[0]) == 1
        store_run(tmp_path, resumed_settings)
