"""The help text, and the settings page that is generated from it."""

import re
import runpy

import pytest
from repository import ROOT

from rollout_cli.main import app

COMMAND_MODULES = {path.stem for path in ROOT.glob("rollout_cli/commands/[!_]*.py")}
COMMANDS = sorted("eval" if name == "evaluate" else name.replace("_", "-") for name in COMMAND_MODULES)


def test_help_describes_every_command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    app(["--help"])
    described_commands = re.findall(r"^. ([a-z-]+) {2,}[A-Z].*\.", capsys.readouterr().out, re.M)
    assert [name for name in described_commands if not name.startswith("-")] == COMMANDS
    assert {"serve", "serve-env", "view"} <= set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_parameter_has_help_text(command):
    arguments = app[command].assemble_argument_collection(parse_docstring=True)
    assert [argument.name for argument in arguments if not argument.children and not argument.parameter.help] == []


def test_settings_page_matches_the_settings_models():
    expected = runpy.run_path(ROOT / "scripts/settings_page.py")["render_page"]()
    assert (ROOT / "docs/settings.md").read_text() == expected, "run scripts/settings_page.py"
