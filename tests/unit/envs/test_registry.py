"""The environment registry, and the contract between its specs and `EnvSettings`."""

import inspect
import pkgutil

import pytest
from pydantic import ValidationError
from scripted_episodes import get_contents, run_episodes

from envs import registry
from envs.base import EnvironmentFactory, EnvironmentSpec, StepResult
from envs.errors import InputError
from envs.messages import Message
from envs.registry import ENVIRONMENTS, create_spec
from envs.settings import EnvSettings

CUSTOM_NAME = "plugin.py:Env"


class EchoEnvironment:
    tools = ()

    def __init__(self, task):
        self._expected = str(task.extra["seed"])

    async def reset(self):
        return [Message("user", f"Repeat {self._expected}.")]

    async def step(self, completion, truncated=False):
        reward = float(completion.content == self._expected)
        return StepResult(reward, reward, done=True)

    async def truncate_episode(self):
        return StepResult(None, 0.0, done=True)

    async def close(self):
        pass


class EchoSpec(EnvironmentSpec):
    setting_names = frozenset({"seeds"})

    def create_factory(self, tasks=(), group_size=1):
        return EnvironmentFactory(EchoEnvironment)


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_registered_spec_imports_and_subclasses_environment_spec(name):
    spec_class = pkgutil.resolve_name(ENVIRONMENTS[name])
    assert issubclass(spec_class, EnvironmentSpec)
    assert not inspect.isabstract(spec_class)
    assert type(create_spec(EnvSettings(name=name))) is spec_class


@pytest.mark.parametrize("name", [*ENVIRONMENTS, CUSTOM_NAME])
def test_spec_setting_names_are_env_settings_fields(name):
    assert create_spec(EnvSettings(name=name)).setting_names <= EnvSettings.model_fields.keys()


def test_every_env_settings_field_is_common_or_belongs_to_registered_spec():
    spec_settings = {setting for path in ENVIRONMENTS.values() for setting in pkgutil.resolve_name(path).setting_names}
    assert spec_settings | registry.COMMON_SETTINGS == EnvSettings.model_fields.keys()


@pytest.mark.parametrize(
    ("name", "setting", "value", "owner"),
    [
        ("quant_desk", "sandbox", "none", "coding"),
        ("quant_desk", "command", "serve {port}", "openenv"),
        ("coding", "reward", "sum", "openenv"),
        ("openenv", "reply", "text", "quant_desk"),
        (CUSTOM_NAME, "tools", ["read_file"], "coding"),
    ],
)
def test_create_spec_rejects_ignored_setting_and_names_its_owner(name, setting, value, owner):
    expected = rf"env\.{setting} is a setting of the {owner} environment, but env\.name is {name}\. .*name {owner}\.$"
    with pytest.raises(InputError, match=expected):
        create_spec(EnvSettings(name=name, **{setting: value}))
    assert setting in create_spec(EnvSettings(name=owner, **{setting: value})).setting_names


def test_create_spec_accepts_ignored_setting_at_its_default():
    assert "sandbox" not in create_spec(EnvSettings(name="quant_desk", sandbox="bubblewrap")).setting_names


def test_new_spec_runs_episode_once_registered(monkeypatch):
    with pytest.raises(ValidationError, match=r"env\.name must be .*got 'echo'"):
        EnvSettings(name="echo")
    monkeypatch.setitem(ENVIRONMENTS, "echo", f"{__name__}:EchoSpec")
    [episode] = run_episodes("0", name="echo", seeds=2)
    assert (get_contents(episode), episode.reward) == (["Repeat 0."], 1)
    assert run_episodes("1", name="echo")[0].reward == 0
