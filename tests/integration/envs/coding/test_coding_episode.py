import asyncio
import shutil
from types import SimpleNamespace

import pytest
from coding_agents import make_environment, make_tool_completion, start_episode

from envs.base import StepResult
from envs.coding.environment import SYSTEM_PROMPT
from envs.errors import EpisodeError, RolloutError
from envs.messages import Message, ToolCall

DOUBLING_CHECK = {
    "command": "sh main.sh",
    "cases": [{"stdin": "21\n", "stdout": "42\n"}, {"stdin": "404\n", "stdout": "808"}],
}


def test_episode_without_check_ends_unscored_at_first_completion_without_tool_call():
    with start_episode() as agent:
        assert agent.prompt_messages == [Message("system", SYSTEM_PROMPT), Message("user", "Do it.")]
        completion = make_tool_completion("list_directory")
        assert agent.step(completion) == StepResult(
            None, None, False, True, [Message("tool", "(empty)", call=completion.tool_calls[0])]
        )
        assert agent.end_attempt() == StepResult(None, None, True, True, [])
        with pytest.raises(RuntimeError, match="after the episode ended"):
            agent.end_attempt()


def test_reset_with_empty_system_prompt_omits_system_message():
    with start_episode(system_prompt="") as agent:
        assert agent.prompt_messages == [Message("user", "Do it.")]


def test_episode_reward_is_best_pass_fraction_and_feedback_hides_cases():
    with start_episode(check=DOUBLING_CHECK) as agent:
        step = agent.step(
            make_tool_completion("write_file", file_path="main.sh", content="cat >&2; echo '42  '; echo\n")
        )
        assert (step.reward, step.episode_reward) == (None, 0.0)
        feedback = (
            "1 of 2 hidden cases passed. In the first to fail, the command printed a wrong output. "
            "Fix your work, then reply without calling a tool."
        )
        assert agent.end_attempt() == StepResult(0.5, 0.5, False, True, [Message("user", feedback)])
        agent.run_shell("echo 'exit 3' >> main.sh")
        assert "0 of 2 hidden cases passed. In the first to fail, the command exited with status 3" in str(
            agent.end_attempt()
        )
        assert agent.end_attempt() == StepResult(0.0, 0.5, True, True, [])


def test_step_at_last_turn_runs_check_after_tool_calls():
    with start_episode(check=DOUBLING_CHECK, max_turns=1) as agent:
        step = agent.step(make_tool_completion("write_file", file_path="main.sh", content="read n; echo $((2 * n))"))
    assert (step.reward, step.episode_reward, step.done, step.reached_turn_limit) == (1, 1, True, True)
    assert [message.content for message in step.messages] == ["Wrote main.sh"]


@pytest.mark.parametrize(
    ("check", "attempts", "reached_turn_limit"), [("true", 3, False), ("false", 1, False), ("false", 3, True)]
)
def test_step_at_last_turn_reports_turn_limit_only_if_another_attempt_would_follow(check, attempts, reached_turn_limit):
    with start_episode(check=check, attempts=attempts, max_turns=1) as agent:
        step = agent.end_attempt()
    assert (step.done, step.reached_turn_limit, step.messages) == (True, reached_turn_limit, [])


def test_check_runs_on_copy_and_hides_its_files_and_output():
    check = {"command": "./check.sh", "files": {"check.sh": "#!/bin/sh\necho secret; touch mark; rm kept; test -f ok"}}
    with start_episode({"kept": ""}, check) as agent:
        assert agent.expect_result("list_directory") == "kept"
        assert agent.end_attempt().messages[0].content.startswith("The check exited with status 1. Fix")
        assert agent.expect_result("list_directory") == "kept"
        agent.run_shell("touch ok")
        assert agent.end_attempt() == StepResult(1.0, 1.0, True, True, [])


def test_check_files_replace_conflicting_paths(tmp_path):
    (tmp_path / "secret").write_text("outside")
    names = ["file", "link", "directory", "fifo", "linked/secret", "plain/a", "locked/a"]
    check = {"command": f"cat {' '.join(names)}; cat out", "files": dict.fromkeys(names, "x")}
    check["cases"] = [{"command": f"{check['command']} || true", "stdout": "xxxxxxx"}]
    with start_episode(check=check) as agent:
        agent.run_shell(
            f"echo old > file; ln -s {tmp_path}/secret link; mkdir -p directory/a; mkfifo fifo pipe; touch plain; "
            f"ln -s {tmp_path} linked; ln -s {tmp_path}/secret out; mkdir locked; touch locked/a; chmod 500 locked"
        )
        assert agent.end_attempt().reward == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["outside"]


def test_check_does_not_expose_expected_output_to_solution():
    search = "grep -rhaos 'expect[e]d-[0-9]*' . /tmp /proc/[0-9]*/cmdline /proc/[0-9]*/environ - | head -n 1"
    with start_episode({"main.sh": search}, {"command": "sh main.sh", "cases": [{"stdout": "expected-7"}]}) as agent:
        assert agent.end_attempt().reward == 0
        agent.run_shell("echo expected-7 > planted")
        assert agent.end_attempt().reward == 1


def test_check_skips_remaining_cases_after_timeout():
    cases = [{"command": "sleep 60", "stdout": "a"}, {"command": "echo a", "stdout": "a"}]
    with start_episode(check={"cases": cases}, limits={"seconds": 0.2}) as agent:
        step = agent.end_attempt()
    assert step.reward == 0
    assert "was stopped: it ran for more than 0.2 s" in step.messages[0].content


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (ToolCall("b", "write_file", '{"file_path": "invalid", "content": "cut of'), "not one complete JSON object"),
        (ToolCall("b", "write_file", '["invalid", ""]'), "not one complete JSON object"),
        (ToolCall("b", "write_file", r'{"file_path": "invalid", "content": "\ud800"}'), "not one complete JSON object"),
        (ToolCall("b", "write_file", '{"file_path": "invalid"}'), "content: Field required"),
        (
            ToolCall("b", "write_file", '{"file_path": "invalid", "content": 1}'),
            "content: Input should be a valid string",
        ),
        (ToolCall("b", "list_directory", '{"workspace": "/"}'), "workspace: Extra inputs"),
        (ToolCall("b", "web_search", "{}"), "no tool named 'web_search'; the tools are: read_file, write_file"),
        (ToolCall("b", "", "<tool_call"), "could not be read"),
        (ToolCall("a", "write_file", '{"file_path": "invalid", "content": ""}'), "'a' is repeated"),
    ],
)
def test_step_returns_error_for_malformed_call_and_runs_other_calls(call, cause):
    calls = (
        ToolCall("a", "write_file", '{"file_path": "valid", "content": ""}'),
        call,
        ToolCall("c", "list_directory", "{}"),
    )
    with start_episode() as agent:
        step = agent.step(Message("assistant", "", tool_calls=calls))
    assert (step.valid, step.done) == (False, False)
    assert [(message.call, message.is_error) for message in step.messages] == list(zip(calls, [0, 1, 0], strict=True))
    assert cause in step.messages[1].content
    assert step.messages[2].content == "valid"


def test_step_with_well_formed_failing_call_is_valid():
    with start_episode() as agent:
        step = agent.step(make_tool_completion("read_file", file_path="absent"))
    assert (step.valid, step.messages[0].content) == (True, "Error: absent: No such file or directory")


@pytest.mark.parametrize(
    "completion", [make_tool_completion("run_command", command="true"), Message("assistant", "Done.")]
)
def test_step_on_full_disk_raises_rollout_error(completion, monkeypatch):
    with start_episode(check="true") as agent:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        with pytest.raises(RolloutError, match="is full"):
            agent.step(completion)


def test_reset_with_oversized_starting_files_raises_error_naming_setting():
    with (
        pytest.raises(EpisodeError, match=r"env\.limits\.file_mb"),
        start_episode({"a": "x" * 5_000_000}, limits={"file_mb": 1}),
    ):
        pass


def test_concurrent_episodes_on_one_event_loop_have_separate_workspaces():
    async def run_episode(index):
        environment = make_environment(check={"command": "cat out", "cases": [{"stdout": str(index)}]})
        try:
            await environment.reset()
            await environment.step(make_tool_completion("run_command", command=f"echo {index} >> out"))
            return (await environment.step(Message("assistant", "Done."))).reward
        finally:
            await environment.close()

    async def run_episodes():
        return await asyncio.gather(*map(run_episode, range(32)))

    assert asyncio.run(run_episodes()) == [1] * 32
