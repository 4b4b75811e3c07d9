"""Errors for the options of verl and TRL, and their table in the docs."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError
from repository import ROOT

from envs.support.foreign_options import FOREIGN_OPTIONS, USAGE_NOTES, find_equivalent_setting
from rollout_cli.config import list_setting_names
from rollout_cli.main import main
from trainer.settings import TrainSettings

SETTINGS_BY_OPTION = {option: setting for setting, options in FOREIGN_OPTIONS.items() for option in options.split()}


def test_every_option_maps_to_an_existing_setting():
    assert {option: find_equivalent_setting(option) for option in SETTINGS_BY_OPTION} == SETTINGS_BY_OPTION
    assert USAGE_NOTES.keys() <= FOREIGN_OPTIONS.keys() <= {*list_setting_names(TrainSettings), "--out"}


def test_trl_options_exist_in_trl():
    from trl import GRPOConfig, ModelConfig, ScriptArguments

    names = {
        field.name for config in (GRPOConfig, ModelConfig, ScriptArguments) for field in dataclasses.fields(config)
    }
    trainer_arguments = {"train_dataset", "eval_dataset", "reward_funcs"}
    assert {option for option in SETTINGS_BY_OPTION if "." not in option} - names == trainer_arguments


def test_documented_table_equals_table_of_errors():
    text = (ROOT / "docs/migrating.md").read_text().replace("…", "actor_rollout_ref.")
    rows = re.findall(r"^\|(.*)\|(.*)\| `(.*)` \|(.*)\|$", text, re.M)
    assert {setting: (verl + trl).replace(",", "").split() for verl, trl, setting, _ in rows} == {
        setting: options.split() for setting, options in FOREIGN_OPTIONS.items()
    }
    assert {setting: note.strip() for *_, setting, note in rows if note.strip()} == USAGE_NOTES


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("train --lr 1e-6", "", "no option lr. The equivalent of this verl or TRL option is --trainer.learning-rate."),
        ("train --trainer.beta=0.1", "", "is --trainer.kl-coefficient."),
        ("collect --num_generations 8", "", "is --group-size."),
        ("train --batch-size 8", "", "is --trainer.groups-per-step. It counts the prompts"),
        ("train --output_dir x", "", "is --out."),
        ("train --trainer.save_freq 5", "", "is --trainer.checkpoint-every."),
        ("train actor_rollout_ref.rollout.n=8", "", "is --group-size."),
        ("train +data.train_files=a/b.parquet", "", "is --env.tasks."),
        ("train algorithm.adv_estimator=grpo trainer.test_freq=5", "", "is --eval.every."),
        ("train algorithm.gamma=1", "", "Settings are flags"),
        ("train steps=3", "", "Settings are flags"),
        ("train --env.path x", "", "Unknown option"),
        ("view . --lr 1", "", "Unknown option"),
        ("train a.toml", "steps = 1\nbeta = 0", "a.toml:2: there is no setting beta. The equivalent"),
        ("train a.toml", "[trainer]\nlr = 1", "a.toml:2: there is no setting trainer.lr. The equivalent"),
        (
            "train a.toml",
            "[actor_rollout_ref.rollout]\nmode = 1\nn = 8",
            "a.toml:3: there is no setting actor_rollout_ref.rollout.n.",
        ),
    ],
)
def test_command_names_equivalent_setting(arguments, config, message, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("a.toml").write_text(config)
    monkeypatch.setattr(sys, "argv", ["rollout", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"num_generations": 8}, "group_size"),
        ({"trainer": {"lr": 1e-6}}, "trainer.learning_rate"),
        ({"actor_rollout_ref.actor.kl_loss_coef": 0.1}, "trainer.kl_coefficient"),
    ],
)
def test_settings_class_names_equivalent_setting(options, setting):
    with pytest.raises(ValidationError, match=f"verl or TRL option is {setting}"):
        TrainSettings(**options)
