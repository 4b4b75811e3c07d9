import pytest

from rollout.policy.validation import read_api_key
from rollout.settings import PolicySettings

API_KEY = "sk-hush-hush"


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("http://localhost:8000/v1", None, True),
        ("https://api.openai.com.example.test/v1", None, False),
        ("http://example.test/v1", "OPENAI_API_KEY", True),
    ],
)
def test_openai_api_key_is_used_for_other_hosts_only_if_named(url, variable, is_sent, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert read_api_key(PolicySettings(base_url=url, api_key_env=variable)) == API_KEY * is_sent
