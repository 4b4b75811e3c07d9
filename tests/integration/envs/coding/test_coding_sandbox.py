import asyncio
import os
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from coding_agents import HELPERS_DIRECTORY, make_environment, make_tool_completion, start_episode
from processes import filter_running_processes, list_descendants, run_process, start_process, wait_until

from envs.errors import InputError, RolloutError
from envs.sandbox.sandbox import Sandbox


@pytest.fixture
def temp_root(monkeypatch):
    """Yield a new TMPDIR which, unlike `tmp_path`, the user nobody can access."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        monkeypatch.setenv("TMPDIR", directory)
        monkeypatch.setattr(tempfile, "tempdir", directory)
        yield Path(directory)


def find_sleep_processes(pid):
    with suppress(psutil.NoSuchProcess):
        return [process for process in list_descendants(pid) if process.name() == "sleep"]
    return []


def test_sandbox_mounts_only_system_and_private_writable_directories(temp_root):
    (temp_root / "secret").write_text("classified")
    with start_episode() as agent:
        assert "No such file" in agent.expect_shell_error(f"cat {temp_root}/secret")
        assert agent.run_shell("ls / | grep -v -e bin -e lib").split() == [
            "dev",
            "etc",
            "proc",
            "tmp",
            "usr",
            "workspace",
        ]
        mounts = [line.split() for line in agent.run_shell("cat /proc/mounts").splitlines()]
        writable = {mount[1] for mount in mounts if mount[3].startswith("rw")}
        assert {path for path in writable if not path.startswith("/dev/")} == {"/workspace", "/tmp"}
        agent.run_shell("touch /tmp/a /dev/shm/a")
        assert agent.run_shell("find /tmp /dev/shm -type f") == "(empty)"


def test_sandbox_drops_privileges():
    with start_episode() as agent:
        assert set(agent.run_shell("grep ^Cap /proc/self/status | cut -f 2").split()) == {"0" * 16}
        assert agent.run_shell("id -u") != "0\n"
        assert "unshare failed" in agent.expect_shell_error("unshare --user true")


def test_sandbox_blocks_network_access():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect_command = f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        with start_episode() as agent:
            assert "Connection refused" in agent.expect_shell_error(connect_command)
        with start_episode(kind="none") as agent:
            agent.run_shell(connect_command)


def test_sandbox_hides_host_environment_variables():
    script = (
        "from coding_agents import start_episode\n"
        "with start_episode() as agent: print(agent.run_shell('env; cat /proc/*/environ /proc/*/cmdline'))"
    )
    output = run_process(
        sys.executable, "-c", script, cwd=HELPERS_DIRECTORY, env={**os.environ, "TEST_KEY": "made-up"}
    ).stdout
    assert "HOME=/tmp" in output
    assert "made-up" not in output


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
def test_sandbox_enforces_timeout_and_output_limit(kind):
    with start_episode(kind=kind, limits={"seconds": 1, "output_kb": 1}) as agent:
        result = agent.expect_error("run_command", command="trap '' TERM; echo begun; sleep 60", timeout=0.3)
        assert result == "Error: the command was stopped: it ran for more than 0.3 s\nbegun"
        assert "more than 1 s" in agent.expect_error("run_command", command="exec >&- 2>&-; sleep 60", timeout=600)
    with start_episode(kind=kind, limits={"output_kb": 1}) as agent:
        result = agent.run_shell("seq 10000")
        assert (result[:4], result[-11:], len(result) <= 1024) == ("1\n2\n", "9999\n10000\n", True)
        assert "printed more than 4 MB" in agent.expect_shell_error("head -c 6M /dev/zero")


def test_sandbox_limits_memory_per_process_and_in_total():
    allocate_command = "python3 -c 'import time; data = b\"x\" * {} * 2**20; time.sleep(60)'"
    with start_episode(limits={"memory_mb": 64}) as agent:
        assert "MemoryError" in agent.expect_shell_error(allocate_command.format(80))
        assert "more than 64 MB of memory" in agent.expect_shell_error(
            f"{allocate_command.format(35)} & {allocate_command.format(35)}"
        )


def test_sandbox_limits_process_count(monkeypatch):
    monkeypatch.setattr("envs.sandbox.sandbox.MAX_PROCESSES", 8)
    with start_episode() as agent:
        result = agent.expect_shell_error("sh -c 'for n in $(seq 20); do sleep 60 & done; wait'")
        assert "fork" in result or "more than 8 processes" in result


def test_sandbox_limits_file_and_directory_sizes():
    fill_command = "for n in 1 2 3 4 5; do head -c 1M /dev/zero > {}/$n || exit; done"
    with start_episode({"start": ""}, limits={"file_mb": 1}) as agent:
        agent.expect_shell_error("head -c 2M /dev/zero > big")
        assert agent.run_shell("stat -c %s big") == f"{2**20}\n"
        assert "at most 1 MB" in agent.expect_error("write_file", file_path="a", content="x" * (2**20 + 1))
        assert "No space left" in agent.expect_shell_error(fill_command.format("/tmp"))
        assert "No space left" in agent.expect_shell_error(fill_command.format("/dev/shm"))
        for command in [fill_command.format(".") + "; sleep 600", "truncate -s 1M {1..5}", "touch {1..1100}"]:
            assert "held more than 4 MB, so it was reset" in agent.expect_shell_error(command)
            assert agent.expect_result("list_directory") == "start"


def test_workspace_corrupted_by_agent_raises_no_exception_and_is_removed(temp_root):
    with start_episode(check="true") as agent:
        nest_command = "python3 -c \"import os; [(os.mkdir('d'), os.chdir('d')) for _ in range(2500)]\""
        assert "nested too deeply" in agent.expect_shell_error(nest_command)
        agent.run_shell("touch unreadable; chmod 0 unreadable .")
        assert agent.run_shell("kill -9 1; echo alive") == "alive\n"
        assert agent.end_attempt().reward == 1
    assert not list(temp_root.iterdir())


def test_sandbox_kills_background_processes_when_command_exits():
    with start_episode() as agent:
        agent.run_shell("mkfifo ready; setsid flock lock sh -c 'echo > ready; sleep 600' & cat ready")
        agent.run_shell("flock --nonblock lock true")


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
def test_close_after_cancelled_step_removes_processes_and_files(temp_root, kind):
    async def cancel_step():
        environment = make_environment(kind=kind, limits={"seconds": 3600})
        await environment.reset()
        step = asyncio.create_task(environment.step(make_tool_completion("run_command", command="sleep 3600; true")))
        processes = await asyncio.to_thread(wait_until, lambda: find_sleep_processes(os.getpid()))
        step.cancel()
        await environment.close()
        return processes

    processes = asyncio.run(cancel_step())
    wait_until(lambda: not filter_running_processes(processes))
    assert not list(temp_root.iterdir())


def test_close_before_or_during_reset_removes_files(temp_root):
    async def cancel_reset():
        await make_environment().close()
        environment = make_environment({str(index): "" for index in range(100)})
        reset = asyncio.create_task(environment.reset())
        await asyncio.sleep(0)
        reset.cancel()
        await environment.close()

    asyncio.run(cancel_reset())
    assert not list(temp_root.iterdir())


def test_killed_run_leaves_nothing_and_next_run_removes_only_stale_directory(temp_root):
    script = (
        "from coding_agents import start_episode\n"
        "with start_episode(limits={'seconds': 3600}) as agent: agent.run_shell('setsid -w sleep 3600')"
    )
    with start_episode({"active": ""}) as agent:
        with start_process(sys.executable, "-c", script, cwd=HELPERS_DIRECTORY) as killed_run:
            wait_until(lambda: find_sleep_processes(killed_run.pid))
            processes = list_descendants(killed_run.pid)
        wait_until(lambda: not filter_running_processes(processes))
        wait_until(lambda: len(list(temp_root.iterdir())) == 1)
        (temp_root / "rollout-coding-stale/workspace").mkdir(parents=True)  # As if its reaper had been killed too.
        run_process(sys.executable, "-c", "from envs.sandbox.sandbox import Sandbox; Sandbox().verify_startup()")
        assert len(list(temp_root.iterdir())) == 1
        assert agent.expect_result("list_directory") == "active"


def test_verify_startup_without_bubblewrap_accepts_only_sandbox_none(monkeypatch):
    Sandbox().verify_startup()
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(InputError, match=r'(?s)not on PATH.*apt install bubblewrap.*env\.sandbox = "none"'):
        Sandbox().verify_startup()
    Sandbox("none").verify_startup()


def test_sandbox_startup_failure_raises_instead_of_scoring(temp_root, monkeypatch):
    (temp_root / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2; exit 1")
    (temp_root / "bwrap").chmod(0o755)
    with start_episode(check="true") as agent:
        assert "status 1" in agent.expect_shell_error("echo 'bwrap: no namespaces' >&2; exit 1")
        monkeypatch.setenv("PATH", f"{temp_root}:{os.environ['PATH']}")
        for operation in [lambda: agent.run_shell("true"), agent.end_attempt, Sandbox().verify_startup]:
            with pytest.raises(RolloutError, match="cannot start: bwrap: no namespaces"):
                operation()
