"""Secrets in free-form settings are kept in memory, and are neither stored nor printed."""

import json
import sys

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from envs.errors import InputError
from envs.support.redaction import REDACTED, Redactor, redact_settings
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings
from rollout_cli import main
from rollout_cli.config import load_settings
from rollout_cli.output import resolve_run_location

SECRET_NAMES = [
    *("api_key", "apiKey", "APIKEY", "x-api-key", "api_keys", "api_key_2", "key", "Ocp-Apim-Subscription-Key"),
    *("token", "hf_token", "accessToken", "aws_session_token", "aws_secret_access_key", "client_secret"),
    *("password", "Authorization", "Helicone-Auth", "Cookie", "vertex_credentials"),
]
PUBLIC_NAMES = [
    *("max_tokens", "stop_token_ids", "prompt_cache_key", "thinking_token_budget", "tokenizer", "eos_token", "author"),
    *("skip_special_tokens", "max_num_batched_tokens", "num_key_value_heads", "keyword", "monkey", "api_key_env"),
]
TABLE_NAMES = st.sampled_from(["extra_body", "template_args", "vllm"])
NESTINGS = st.lists(st.sampled_from([lambda inner: {"outer": inner}, lambda inner: [1, inner], json.dumps]), max_size=3)


def make_settings(table_name, nesting, entry):
    for wrap in nesting:
        entry = wrap(entry)
    return RolloutSettings(policy={table_name: entry if isinstance(entry, dict) else {"outer": entry}})


@pytest.mark.parametrize("name", SECRET_NAMES + PUBLIC_NAMES)
def test_value_is_masked_only_under_a_secret_name(name):
    assert Redactor().redact_value({name: "a"}, ["vllm"]) == {name: REDACTED if name in SECRET_NAMES else "a"}


@given(TABLE_NAMES, NESTINGS, st.sampled_from(SECRET_NAMES), st.sampled_from(["k987654", 987654, {"user": ["987654"]}]))
def test_secret_at_any_depth_is_masked_for_output_and_kept_in_memory(table_name, nesting, name, secret):
    settings = make_settings(table_name, nesting, {name: secret})
    [(key, value)] = getattr(settings.policy, table_name).items()
    flag = f"--policy.{table_name.replace('_', '-')}.{key}"
    arguments = Redactor().redact_arguments([flag, json.dumps(value), f"{flag}={json.dumps(value)}"])
    assert "987654" not in f"{redact_settings(settings.model_dump(mode='json'))} {settings!r} {settings} {arguments}"
    assert "987654" in load_settings(RolloutSettings, None, settings).model_dump_json()


@given(TABLE_NAMES, NESTINGS, st.sampled_from(PUBLIC_NAMES), st.sampled_from(["The key: a=1", 5, [1, 2], None]))
def test_settings_without_secrets_are_stored_unchanged(table_name, nesting, name, value):
    entry = {name: value, "hf_token": True, "properties": {"password": {"type": "string"}}}
    dumped = make_settings(table_name, nesting, entry).model_dump(mode="json")
    assert redact_settings(dumped) == dumped


@pytest.mark.parametrize(
    "template",
    [
        "HF_TOKEN=@@ serve --port {port}",
        "docker run -e JUDGE_API_KEY=@@ --env=DB_PASSWORD=@@ -p {port}:8000 image",
        "serve --api-key @@ --token=@@ --max-tokens 5 --no-auth --port {port}",
        "serve {port} --db postgres://me:@@@localhost/db --judge 'http://localhost/?a=1&key=@@&b=2'",
        "serve {port} -H 'Authorization: Bearer @@' -H 'X-Api-Key: @@' --options '{\"api_key\": \"@@\"}'",
        'API_KEY=$KEY serve --token "${TOKEN}" --port {port}',
    ],
)
def test_command_is_stored_with_only_its_secrets_masked(template):
    settings = RolloutSettings(env={"command": template.replace("@@", "hush")})
    expected = template.replace("@@", REDACTED)
    assert redact_settings(settings.model_dump())["env"]["command"] == expected
    assert Redactor().redact_arguments(["--env.command", settings.env.command]) == ["--env.command", expected]


def test_run_with_stored_secret_resumes_with_rotated_key_and_loses_the_secret(tmp_path):
    def resume_run(**extra_body):
        with open_run(
            tmp_path, "collect", RolloutSettings(policy={"extra_body": extra_body}), tiny.make_tasks(1)
        ) as run:
            return run

    run_id = resume_run(min_p=0.1).id
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["settings"]["policy"]["extra_body"] |= {"api_key": "hush-old", "headers": {"Cookie": "hush-old"}}
    for directory in (tmp_path, tmp_path / "eval/step-000000"):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "run.json").write_text(json.dumps(manifest))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").touch()

    with pytest.raises(InputError, match=r"policy\.extra_body was") as caught:
        resume_run(min_p=0.2, api_key="hush-new")
    assert "hush" not in str(caught.value)
    run = resume_run(min_p=0.1, api_key="hush-new")
    assert (run.id, run.settings.policy.extra_body["api_key"]) == (run_id, "hush-new")
    assert ["hush" in path.read_text() for path in tmp_path.rglob("run.json")] == [False, False]
    assert resume_run(min_p=0.1).id == run_id


def test_resume_command_is_masked_and_its_placeholder_is_rejected(monkeypatch):
    arguments = ["collect", "--policy.extra-body.api_key", "hush", "--env.columns.key", "id", "--out", "out"]
    monkeypatch.setattr(sys, "argv", ["rollout", *arguments])
    assert resolve_run_location("out", "collect")[1] == f"rollout {' '.join(arguments)}".replace(
        "hush", f"'{REDACTED}'"
    )
    with pytest.raises(ValidationError, match="Replace it with the secret"):
        RolloutSettings(policy={"extra_body": {"api_key": REDACTED}})


@pytest.mark.filterwarnings("ignore:Cyclopts application invoked without tokens")
@pytest.mark.parametrize(
    "arguments",
    [
        ["--policy.api-key=hush"],
        ["--policy.extra-body.api_key", "hush", "--policy.extra-body.api_key", "hush"],
        ["--policy.extra-body", '[{"api_key": "hush"}]'],
        ["--env.command", "TOKEN=hush serve"],
    ],
)
def test_usage_error_quotes_no_secret(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollout", "collect", *arguments])
    monkeypatch.setattr(main, "raise_gc_threshold", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        main.main()
    assert "hush" not in capsys.readouterr().err
