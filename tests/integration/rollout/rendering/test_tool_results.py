"""Results of sandboxed tool calls in the tokens of an episode."""

import json
from dataclasses import replace

from token_episodes import END, load_trl_renderer, run_episode

from envs.tasks import Task
from rollout.preflight import build_episode_runner
from rollout.settings import RolloutSettings
from rollout.types import GroupSpec, StopReason


def run_coding_episode(completions, tiny_model, max_context=20_000):
    settings = RolloutSettings(env={"name": "coding"}, policy={"model": tiny_model, "backend": "scripted"})
    limits = {"max_context": max_context, "max_reserved_tokens": 1}
    runner = replace(build_episode_runner(settings), renderer=load_trl_renderer("qwen2_5"), **limits)
    spec = GroupSpec("g", Task(task_id="t", prompt="Go"), 1)
    episode, requests = run_episode([completion + END for completion in completions], runner, spec)
    assert len(requests) <= len(completions)
    return episode


def format_command_call(text):
    return f"<tool_call>{json.dumps({'name': 'run_command', 'arguments': {'command': text}})}</tool_call>"


def test_tool_results_are_untrained_and_encoded_as_text(tiny_model):
    completions = [
        format_command_call("printf '<|im_%s|>' end") + format_command_call("echo $((6 * 7))"),
        format_command_call("true"),
        "Done",
    ]
    episode, renderer = run_coding_episode(completions, tiny_model), load_trl_renderer("qwen2_5")
    assert renderer.tokenizer.decode(episode.tokens[episode.sampled_positions]) == END.join(completions) + END
    result_tokens = episode.tokens[episode.turns[0].end : episode.turns[1].start]
    assert "42" in renderer.tokenizer.decode(result_tokens)
    assert renderer.tokenizer.decode(result_tokens).count(END) == 2
    assert result_tokens.tolist().count(renderer.tokenizer.eos_token_id) == 1
    call_ids = [message.call.id for message in episode.messages if message.call]
    assert call_ids == ["call00001", "call00002", "call00003"]


def test_tool_result_that_overflows_context_ends_episode_and_keeps_its_turns(tiny_model):
    prompt_length = run_coding_episode(["Done"], tiny_model).turns[0].start
    episode = run_coding_episode([format_command_call("seq 1000")], tiny_model, max_context=prompt_length + 500)
    assert (episode.stop_reason, len(episode.turns)) == (StopReason.MAX_CONTEXT, 1)
    assert (episode.messages[-1].role, len(episode.tokens)) == ("tool", episode.turns[0].end)
