"""Multi-attempt episodes, and their export."""

from processes import read_records
from sample_episodes import TOOLS, write_dump

from envs.messages import Message, ToolCall
from rollout.dump.export import export_dump
from rollout.settings import RolloutSettings
from rollout.types import NO_TOKENS, Episode, StopReason, Turn

HISTORY = (Message("user", "Hi."), Message("assistant", "Hello."))


def make_episode(completions, history=(), tools=()):
    """Return an episode of `completions`, which are (message or text, reward) pairs. "garbage" is invalid."""
    messages, turns = [*history, Message("user", "Question?")], []
    for completion, reward in completions:
        message = Message("assistant", completion) if isinstance(completion, str) else completion
        feedback = [Message("tool", "result", call=call) for call in message.tool_calls] or [Message("user", "No.")]
        messages += [message, *feedback]
        turns.append(Turn(1, 2, StopReason.DONE, 0, 1e9, reward=reward, valid=completion != "garbage"))
    reward = max(reward for _, reward in completions if reward is not None)
    return Episode(NO_TOKENS, turns, messages[:-1], tools, reward, StopReason.DONE, 1e9)


def make_call(arguments):
    return Message("assistant", "", tool_calls=(ToolCall("id1", "note", arguments),))


def export_episodes(directory, episodes, env=None, **options):
    settings = RolloutSettings(group_size=len(episodes), env=env or {})
    export_dump(write_dump(directory / "dump", episodes, settings=settings), directory / "sft.jsonl", **options)
    return read_records(directory / "sft.jsonl")


def get_targets(lines):
    return [message["content"] for line in lines for message in line["completion"]]


RETRIED_EPISODE = make_episode([("41", 0), ("garbage", 0), ("42", 1)])
REASONING_EPISODE = make_episode([("41", 0), (Message("assistant", "42", "Not 41. "), 1)], HISTORY)
CODING_EPISODE = make_episode(
    [(make_call('{"text": "bad"}'), None), ("Done?", 0), (make_call('{"n": 1}'), None), ("Fixed.", 1)], tools=TOOLS
)
