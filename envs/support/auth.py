"""The bearer token of `rollout serve` and `rollout serve-env`. It needs only the standard library."""

import os
from urllib.parse import urlsplit

from envs.errors import InputError
from envs.support.loopback import is_loopback

TOKEN_VARIABLE = "ROLLOUT_TOKEN"
TOKEN_URLS_VARIABLE = "ROLLOUT_TOKEN_URLS"
"""The allowlist of OpenEnv servers that receive the token, since `env.url` may belong to a third party."""


def read_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not all("!" <= char <= "~" for char in token):
        raise InputError(f"{TOKEN_VARIABLE} must contain only printable ASCII characters, without whitespace.")
    return token


def read_server_token(host: str, alternative: str = "") -> str:
    """Return the token for a server on `host`. If a required one is unset, raise an error ending in `alternative`."""
    token = read_token()
    if not (token or is_loopback(host)):
        raise InputError(
            f"To listen on {host!r}, set a token in the environment variable {TOKEN_VARIABLE}{alternative}."
        )
    return token


def read_client_token(url: str) -> str:
    """Return the token for the OpenEnv server at `url`: empty unless ROLLOUT_TOKEN_URLS lists its origin."""
    listed_urls = os.environ.get(TOKEN_URLS_VARIABLE, "").replace(",", " ").split()
    try:
        is_listed = _parse_origin(url) in [_parse_origin(listed_url) for listed_url in listed_urls]
    except ValueError:
        raise InputError(f"{TOKEN_URLS_VARIABLE} must list URLs such as http://host:8000.") from None
    return read_token() if is_listed else ""


def make_auth_headers(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def _parse_origin(url: str) -> tuple[bool, str, int]:
    """Return whether `url` uses TLS, its host and its port."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname:
        raise ValueError(url)
    uses_tls = parts.scheme in ("https", "wss")
    return uses_tls, parts.hostname, parts.port or (443 if uses_tls else 80)
