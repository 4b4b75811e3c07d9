import asyncio
import pickle
import sys

import pytest
from coding_agents import HELPERS_DIRECTORY, make_environment, make_tool_completion, start_episode
from processes import run_process

from envs.coding.tool_registry import ToolRegistry
from envs.errors import InputError, RolloutError

TOOLS_SOURCE = '''
from __future__ import annotations
import dataclasses, sys, threading
from typing import Literal
from envs.errors import RolloutError

BARRIER = threading.Barrier(40)

@dataclasses.dataclass
class Point:
    x: int

def scale_point(point: Point, json: Literal["up", "down"] = "up", *, model_config: int | None = None):
    """Scale a point.

    :param json: The direction.
    """
    return {"x": point.x * (model_config or 2), "direction": json}

async def to_uppercase(text: str) -> str:
    return text.upper() + "\\ud800"

def wait_at_barrier():
    return BARRIER.wait(60)

def raise_error(kind: str):
    raise {"value": ValueError("invalid value"), "exit": SystemExit(2), "down": RolloutError("database down")}[kind]

async def wait_forever():
    import asyncio
    await asyncio.Event().wait()

def get_numpy_values():
    import numpy
    return [numpy.int64(3), numpy.bool_(True)]

def take_untyped(a): ...
def take_variadic(*a: int): ...
def read_file(): ...
'''


@pytest.fixture
def load_tools(tmp_path, monkeypatch):
    (tmp_path / "custom_tools.py").write_text(TOOLS_SOURCE)
    monkeypatch.chdir(tmp_path)
    return lambda *names: ToolRegistry([f"custom_tools.py:{name}" for name in names])


def test_custom_tool_schema_is_built_from_signature_and_docstring(load_tools):
    (schema,) = load_tools("scale_point").schemas
    assert schema["function"]["description"] == "Scale a point."
    assert schema["function"]["parameters"]["required"] == ["point"]
    assert schema["function"]["parameters"]["properties"] == {
        "point": {"$ref": "#/$defs/Point"},
        "json": {"type": "string", "enum": ["up", "down"], "default": "up", "description": "The direction."},
        "model_config": {"type": "integer"},
    }


def test_custom_tool_receives_typed_arguments_and_returns_text(load_tools):
    with start_episode(tool_registry=load_tools("scale_point", "to_uppercase", "get_numpy_values")) as agent:
        assert agent.expect_result("scale_point", point={"x": 2}, model_config=5) == '{"x":10,"direction":"up"}'
        assert "point.x: Input should be a valid integer" in agent.expect_error("scale_point", point={"x": "two"})
        assert agent.expect_result("to_uppercase", text="é") == "É?"
        assert agent.expect_result("get_numpy_values") == "[3,true]"
        assert "no tool named 'run_command'" in agent.expect_error("run_command", command="true")


def test_custom_tool_failure_becomes_error_result_unless_rollout_error(load_tools):
    with start_episode(tool_registry=load_tools("raise_error", "wait_forever"), limits={"seconds": 0.5}) as agent:
        assert agent.expect_error("raise_error", kind="value") == "Error: ValueError: invalid value"
        assert agent.expect_error("raise_error", kind="exit") == "Error: SystemExit: 2"
        assert agent.expect_error("wait_forever") == "Error: the tool ran for more than 0.5 s"
        with pytest.raises(RolloutError, match="database down"):
            agent.call_tool("raise_error", kind="down")


def test_blocking_custom_tools_run_concurrently(load_tools):
    async def call_concurrently(tool_registry):
        return await asyncio.gather(
            *(
                make_environment(tool_registry=tool_registry).step(make_tool_completion("wait_at_barrier"))
                for _ in range(40)
            )
        )

    assert sorted(
        int(step.messages[0].content) for step in asyncio.run(call_concurrently(load_tools("wait_at_barrier")))
    ) == list(range(40))


def test_tool_registry_loads_function_from_module(tmp_path, monkeypatch):
    (tmp_path / "installed_tools.py").write_text(TOOLS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    with start_episode(tool_registry=ToolRegistry(["installed_tools:scale_point"])) as agent:
        assert agent.expect_result("scale_point", point={"x": 2}) == '{"x":4,"direction":"up"}'


def test_pickled_tool_registry_works_without_source_file(load_tools, tmp_path):
    (tmp_path / "tool_registry").write_bytes(pickle.dumps(load_tools("scale_point")))
    (tmp_path / "custom_tools.py").unlink()
    script = (
        "import coding_agents, pickle, sys\n"
        "with coding_agents.start_episode(tool_registry=pickle.load(open(sys.argv[1], 'rb'))) as agent:\n"
        "    print(agent.expect_result('scale_point', point={'x': 1}))"
    )
    assert (
        run_process(sys.executable, "-c", script, tmp_path / "tool_registry", cwd=HELPERS_DIRECTORY).stdout
        == '{"x":2,"direction":"up"}\n'
    )


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["readfile"], "'readfile' is not one of read_file, "),
        (["absent.py:f"], "No such file"),
        (["absent_module:f"], "No module named"),
        (["custom_tools.py:absent"], "has no absent"),
        (["custom_tools.py:BARRIER"], "not a function"),
        (["custom_tools.py:take_untyped"], "the parameter a must have a type"),
        (["custom_tools.py:take_variadic"], "passed by name"),
        (["read_file", "custom_tools.py:read_file"], "two tools are named read_file"),
    ],
)
def test_tool_registry_rejects_invalid_tool(load_tools, names, cause):
    with pytest.raises(InputError, match=rf"env\.tools: .*{cause}"):
        ToolRegistry(names)
