"""Static checks of the docs' commands, settings and links. tests/cluster/test_first_hour.py runs the commands."""

import re
import shlex
import tomllib

import pytest
from doc_examples import DOC_PAGES, ROOT, extract_code_blocks

from rollout_cli.config import list_setting_names, load_settings
from rollout_cli.main import app
from trainer.settings import TrainSettings

pytestmark = pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)


def test_documented_commands_and_settings_parse(page):
    text = "\n".join(extract_code_blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"(?:^|&& |-- )(?:rollout |python scripts/(?=(?:train|collect|bench)\.py))(.*)", text, re.M)
    for command in commands:
        arguments = shlex.split(
            command.replace(".py ", " ", 1) if re.match(r"\w+\.py", command) else command, comments=True
        )
        function, bound_arguments, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        assert function.__name__ != "help_print", command
        if (config := bound_arguments.arguments.get("config")) and config.parts[0] == "configs":
            load_settings(TrainSettings, ROOT / config).check_trainable()
    for settings in extract_code_blocks(page, "toml"):
        TrainSettings.model_validate(tomllib.loads(settings))


def test_documented_settings_paths_and_links_exist(page):
    text, setting_names = page.read_text(), set(list_setting_names(TrainSettings))
    documented_names = re.findall(r"`((?:env|policy|sampling|trainer|eval)\.[a-z_]+)[` ]", text)
    assert {name for name in documented_names if not name.endswith((".json", ".jsonl", ".py"))} <= setting_names
    for path in re.findall(r"\b(?:scripts|configs|examples|tests|envs|rollout|trainer)/[\w/-]+\.\w+", text):
        assert (ROOT / path).exists(), path
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
