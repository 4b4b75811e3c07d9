"""Both kinds of teacher against plain forward passes, and the rejection of an unsuitable one."""

import json
import random
import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import make_learner
from mock_teacher import serve_mock_teacher
from pydantic import ValidationError

from envs.errors import InputError, RolloutError
from rollout.model.language_model import LanguageModel
from rollout.policy.openai import transport
from rollout.settings import PolicySettings
from rollout.types import Branch, Episode, Group, StopReason, Turn
from trainer.advantages import TeacherTerm, compute_advantages
from trainer.data.samples import TrainingSample, build_samples, mask_truncated_turns
from trainer.evaluation import is_better_evaluation
from trainer.loop import train
from trainer.monitors import ZeroAdvantageError, ZeroAdvantageMonitor
from trainer.policy_update import PolicyUpdate
from trainer.settings import TrainSettings
from trainer.teacher.base import MIN_LOGPROB, compute_teacher_metrics, score_groups, score_samples
from trainer.teacher.endpoint import EndpointTeacher
from trainer.teacher.local import open_local_teacher

TEACHER_OPTIONS = {"architecture": "qwen3", "seed": 1, "vocab_size": tiny.VOCAB_SIZE + 64}
"""Another architecture than the policy's, with a padded embedding."""
TEACHER, TOKENIZER = tiny.make_model(**TEACHER_OPTIONS), tiny.make_tokenizer()
SAMPLE = TrainingSample.from_positions(np.arange(5, dtype=np.int32), [2, 4], 0.0)


class LocalRanks:
    """The interface of `LearnerGroup` for one learner in this process. It computes the gradient and takes no step."""

    def __init__(self, learner):
        self.learner, self.loss_function = learner, learner.loss_function
        self.prefetch_gradients = learner.prefetch_gradients

    def call_on_ranks(self, function, *arguments):
        return function(self.learner, *arguments)

    def train_step(self, samples, token_count, learning_rate):
        return self.learner.compute_gradients(samples, token_count)


@pytest.fixture(scope="module")
def teacher_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), **TEACHER_OPTIONS)


@pytest.fixture(scope="module")
def teachers(teacher_directory):
    with serve_mock_teacher(TEACHER) as server:
        yield {
            "local": open_local_teacher(teacher_directory, PolicySettings(dtype="float32"), TOKENIZER, 64, None),
            "endpoint": EndpointTeacher(server.url, TOKENIZER, 64, None),
        }


@pytest.fixture(scope="module")
def ranks():
    return LocalRanks(make_learner(micro_batch_tokens=24))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.001)
    with serve_mock_teacher(TEACHER) as state:
        yield state


def make_random_group(seed):
    """Return a group whose episodes share prefixes, and interleave the turns of up to three branches."""
    rng, episodes = random.Random(seed), []
    for _ in range(3):
        sequences, turns = [[7, 8, 9] for _ in range(3)], []
        for _ in range(rng.randint(1, 4)):
            tokens = sequences[branch := rng.randrange(3)]
            tokens += rng.choices(range(3), k=rng.randint(0, 2) + (length := rng.randint(1, 3)))
            logprobs = np.float32([rng.gauss(-6, 0.5) for _ in range(length)])
            turns.append(Turn(len(tokens) - length, len(tokens), StopReason.DONE, 0, 0, logprobs, branch=branch))
        main, *others = (Branch(np.int32(tokens), [], ()) for tokens in sequences)
        episodes.append(Episode(main.tokens, turns, [], (), rng.random(), StopReason.DONE, 0, tuple(others)))
    return Group(str(seed), tiny.make_tasks(1)[0], episodes)


def compute_turn_logprobs(module, episode, turn, temperature=1.0):
    tokens = episode.get_branch(turn.branch).tokens[: turn.end]
    return tiny.compute_reference_logprobs(module, tokens, range(turn.start, turn.end), temperature)


def compute_reference_gradient(groups, loss, weight, temperature):
    policy, objectives = tiny.make_model(), []
    for group in groups:
        rewards = [episode.reward for episode in group.episodes]
        for episode in group.episodes:
            reward_advantage = (episode.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            for branch in {turn.branch for turn in episode.turns}:
                turns = [turn for turn in episode.turns if turn.branch == branch]
                new = torch.cat([compute_turn_logprobs(policy, episode, turn, temperature) for turn in turns])
                teacher = torch.cat([compute_turn_logprobs(TEACHER, episode, turn) for turn in turns]).detach()
                old = torch.cat([torch.tensor(turn.logprobs) for turn in turns])
                advantages = (1 - weight) * reward_advantage + weight * (teacher / temperature - old)
                ratios = ((new - old).mean() if loss == "gspo" else new - old).exp().detach()
                is_clipped = torch.where(advantages > 0, ratios > 1.2, ratios < 0.8)
                weights = ratios.clamp(0.8, 1.2) if loss == "cispo" else ratios * ~is_clipped
                objectives.append(weights * advantages * new)
    (-torch.cat(objectives).mean()).backward()
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters()])


@pytest.mark.parametrize("kind", ["local", "endpoint"])
@pytest.mark.parametrize(
    ("loss", "weight", "temperature"), [("clipped", 1, 1), ("clipped", 0.3, 0.7), ("cispo", 0.5, 1), ("gspo", 1, 0.7)]
)
def test_gradient_with_prefetch_equals_reference(teachers, kind, loss, weight, temperature):
    ranks, groups = LocalRanks(make_learner(temperature=temperature, loss=loss)), list(map(make_random_group, range(3)))

    def compute_group_advantages(group):
        return compute_advantages(group, by_attempt=False)._replace(teacher_term=TeacherTerm(weight, temperature))

    update = PolicyUpdate(ranks, compute_group_advantages, 0, 1, partial(score_groups, teachers[kind], ranks))
    update.prefetch_gradients(groups[2:])
    metrics = update.apply_gradients(groups, learning_rate=1)
    actual = torch.cat([master.grad for master in ranks.learner.master_weights.values()])
    expected = compute_reference_gradient(groups, loss, weight, temperature)
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert (metrics["trained_episodes"], metrics["signal_rate"]) == (9, 1)


@settings(max_examples=15)
@given(seeds=st.lists(st.integers(), max_size=2), kind=st.sampled_from(["local", "endpoint"]))
def test_each_turn_gets_the_teacher_logprobs_of_its_own_context(teachers, ranks, seeds, kind):
    groups, log_ratios = score_groups(teachers[kind], ranks, list(map(make_random_group, seeds))), []
    for episode in (episode for group in groups for episode in group.episodes):
        for turn in episode.turns:
            expected = compute_turn_logprobs(TEACHER, episode, turn).detach().numpy()
            assert turn.teacher_logprobs == pytest.approx(expected, abs=1e-4)
            log_ratios += (turn.logprobs - expected).tolist()
    expected_metrics = {"teacher_kl": statistics.mean(log_ratios)} if seeds else {}
    assert compute_teacher_metrics(groups) == pytest.approx(expected_metrics, abs=1e-4)


@settings(max_examples=25)
@given(seed=st.integers(0, 1000), temperature=st.floats(0.5, 2))
def test_expected_gradient_is_that_of_the_kl_between_tempered_models(seed, temperature):
    logits, teacher_logits = torch.randn(2, 6, generator=torch.Generator().manual_seed(seed))
    logprobs = (logits.requires_grad_() / temperature).log_softmax(0)
    kl = (logprobs.exp() * (logprobs - (teacher_logits / temperature).log_softmax(0))).sum()
    turn = Turn(0, 6, StopReason.DONE, 0, 0, logprobs.detach().numpy(), advantage=0.0)
    turn = turn._replace(teacher_logprobs=teacher_logits.log_softmax(0).numpy())
    advantages = torch.tensor(TeacherTerm(1, temperature).compute_token_advantages(turn))
    [difference] = torch.autograd.grad(kl + (logprobs.exp() * advantages).sum(), logits)
    assert difference.abs().max() < 1e-4


def test_local_teacher_computes_each_distinct_token_once(teachers, monkeypatch):
    ranks, forward_tree, sizes = LocalRanks(make_learner()), LanguageModel.forward_tree, []
    monkeypatch.setattr(LanguageModel, "forward_tree", lambda *args: sizes.append(len(args[1])) or forward_tree(*args))
    score_groups(teachers["local"], ranks, [group := make_random_group(0)])
    turns = [(episode.get_branch(turn.branch).tokens, turn.end) for episode in group.episodes for turn in episode.turns]
    assert sizes == [len({tuple(tokens[:length]) for tokens, end in turns for length in range(1, end)})]


@pytest.mark.parametrize("kind", ["local", "endpoint"])
def test_token_in_the_padding_of_the_policy_embedding_gets_the_lowest_logprob(teachers, ranks, kind):
    sample = TrainingSample.from_positions(np.int32([5, 6, 1000, 7]), [1, 2, 3], 0.0)
    first, _, last = tiny.compute_reference_logprobs(TEACHER, [5, 6, 0, 7], [1, 2, 3]).tolist()
    assert score_samples(teachers[kind], ranks, [sample])[0] == pytest.approx([first, MIN_LOGPROB, last], abs=1e-4)


def test_masked_turns_are_not_distilled_and_stop_the_run(teachers, ranks):
    [group] = score_groups(teachers["local"], ranks, [make_random_group(0)])
    episode = group.episodes[0]._replace(reward=None)
    truncated = episode._replace(turns=[turn._replace(stop_reason=StopReason.MAX_TOKENS) for turn in episode.turns])
    advantages = compute_advantages(group._replace(episodes=[episode, truncated]), by_attempt=False, estimator=None)
    advantages = mask_truncated_turns(advantages._replace(teacher_term=TeacherTerm(1)))
    assert advantages.trained_episode_count == 1
    assert sum(len(sample.positions) for sample in build_samples(advantages, 0)) == len(episode.logprobs)
    with pytest.raises(ZeroAdvantageError, match=r"has been masked.*100% of completions are truncated"):
        ZeroAdvantageMonitor(1).record_step({"teacher_kl": 1, "cut_rate": 1, "trained_episodes": 0})


def test_best_model_is_chosen_by_teacher_kl_only_without_a_reward():
    near, far = ({"teacher_kl": kl, "failed_episodes": 0, "reward_low": None} for kl in (1, 2))
    assert is_better_evaluation(near, far) and not is_better_evaluation(far, near)
    assert is_better_evaluation(far | {"reward": 1}, near | {"reward": 0})


def test_endpoint_retries_an_outage_and_sends_each_sequence_once(server):
    teacher = EndpointTeacher(server.url, TOKENIZER, 64, None)
    server.faults += [None, (503, "loading"), (429, {"error": {"message": "busy"}}), (200, "<html>")]
    expected = tiny.compute_reference_logprobs(TEACHER, SAMPLE.tokens, SAMPLE.positions).tolist()
    assert teacher.compute_logprobs([SAMPLE, SAMPLE], None) == [pytest.approx(expected)] * 2
    assert server.prompts.count(SAMPLE.tokens.tolist()) == 1
    teacher._client.outage_seconds, server.faults = 0.01, [None] * 100
    with pytest.raises(RolloutError, match=r"unavailable for 0\.01 s"):
        teacher.compute_logprobs([SAMPLE], None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((401, {"error": "Invalid key sk-teacher-key"}), r"Invalid key \[key\]\n.*ROLLOUT_TEACHER_API_KEY"),
        ((200, {"choices": [{"prompt_logprobs": None}]}), "not that of a vLLM server"),
        ((200, {"choices": [{"prompt_logprobs": [{n: {"logprob": 3}} for n in range(5)]}]}), "logprobs-mode"),
    ],
)
def test_unusable_response_is_an_error_without_the_api_key(server, fault, message, monkeypatch):
    monkeypatch.setenv("ROLLOUT_TEACHER_API_KEY", "sk-teacher-key")
    teacher = EndpointTeacher(server.url, TOKENIZER, 64, None)
    server.faults.append(fault)
    with pytest.raises(InputError, match=message):
        teacher.compute_logprobs([SAMPLE], None)
    assert server.keys == {"Bearer sk-teacher-key"}


def test_changed_teacher_is_detected(server, teachers, ranks, tiny_model, teacher_directory, tmp_path):
    local, endpoint = (teachers[kind].identity for kind in ("local", "endpoint"))
    open_local = partial(open_local_teacher, policy=PolicySettings(), tokenizer=TOKENIZER, max_context=64)
    moved = open_local(str(shutil.copytree(teacher_directory, tmp_path / "moved")), stored=local)
    shutil.copytree(tiny_model, moved.model, dirs_exist_ok=True)
    with pytest.raises(InputError, match="replaced while the run was active"):
        moved.compute_logprobs([SAMPLE], ranks)
    with pytest.raises(InputError, match="has other weights"):
        open_local(tiny_model, stored=local)
    with pytest.raises(InputError, match="is now an endpoint"):
        EndpointTeacher(server.url, TOKENIZER, 64, local)
    resumed = EndpointTeacher(server.url, TOKENIZER, 64, endpoint)
    resumed.compute_logprobs([SAMPLE], None)
    server.module = tiny.make_model(seed=2)
    with pytest.raises(InputError, match="on a fixed text differ"):
        resumed.compute_logprobs([SAMPLE], None)


def test_unsuitable_teacher_is_rejected_before_anything_is_stored(server, tiny_model, tiny_tasks, tmp_path):
    def assert_rejected(teacher, message):
        options = {"env": {"tasks": tiny_tasks}, "policy": {"model": tiny_model}, "trainer": {"teacher": teacher}}
        with pytest.raises(InputError, match=message):
            train(TrainSettings(**options), tmp_path / "run")
        assert not (tmp_path / "run").exists()

    directory = tiny.save_model(tmp_path / "teacher", max_position_embeddings=100)
    assert_rejected(directory, "Set policy.max_context to 100 or less")
    server.max_model_len = 2048
    assert_rejected(server.url, "Set policy.max_context to 2047 or less")
    assert_rejected(f"{server.url}#small", "has no model small, only large")
    assert_rejected(f"{server.url}/other", "must be a vLLM server")
    assert_rejected(str(tmp_path), "trainer.teacher: .* has no config.json")
    definition = json.loads((path := Path(directory, "tokenizer.json")).read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(definition))
    server.tokenizer = type(TOKENIZER).from_pretrained(directory)
    assert_rejected(directory, "another vocabulary.*'a' has the id 64, but 65")
    assert_rejected(server.url, "another vocabulary.*token ids 0 to 319")


def test_invalid_teacher_settings_are_rejected():
    for url in ("http://user:hunter2@localhost/v1", "http://localhost/v1?api_key=hunter2"):
        with pytest.raises(ValidationError, match="must not contain a secret") as error:
            TrainSettings(trainer={"teacher": url})
        assert "hunter2" not in str(error.value)
    with pytest.raises(InputError, match=r"trainer\.teacher is not set"):
        TrainSettings(trainer={"teacher_weight": 0.5}).check_trainable()
    with pytest.raises(InputError, match="group_size must be at least 2"):
        TrainSettings(group_size=1, trainer={"teacher": "large", "teacher_weight": 0.5}).check_trainable()
