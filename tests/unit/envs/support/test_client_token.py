import pytest

from envs.errors import InputError
from envs.support.auth import read_client_token


def test_read_client_token_matches_urls_by_origin(monkeypatch):
    monkeypatch.setenv("ROLLOUT_TOKEN", "secret")
    monkeypatch.setenv("ROLLOUT_TOKEN_URLS", "wss://A.example/ws, http://b.example:8000")
    urls = ["https://a.example:443/x", "http://b.example:8000", "http://a.example", "http://b.example:800"]
    assert [read_client_token(url) for url in urls] == ["secret", "secret", "", ""]
    monkeypatch.setenv("ROLLOUT_TOKEN_URLS", "b.example:8000")
    with pytest.raises(InputError, match="must list URLs"):
        read_client_token(urls[1])
