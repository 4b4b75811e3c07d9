"""A client for `rollout serve`. It needs only the standard library."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from envs.errors import InputError, RolloutError
from envs.support.auth import make_auth_headers, read_token

_RETRY_DELAYS = (0.1, 0.5, 2, 5)
"""The seconds to wait before each retry of a request that received no response."""


class RequestRejectedError(RolloutError):
    """An error response, with its HTTP `status`."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class UnreachableError(RolloutError):
    """A request without a response. It may or may not have taken effect."""


class Client:
    def __init__(self, url: str = "http://127.0.0.1:8100", cursor: str | None = None) -> None:
        self.cursor = cursor
        """The cursor of the last streamed event. A new client resumes the stream from it."""
        self._url, self._token = urlsplit(url), read_token()
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise InputError(f"url must be an HTTP URL such as http://127.0.0.1:8100, got {url!r}.")

    def policy(self) -> dict[str, Any]:
        return self._send_with_retries("GET", "/policy")

    def tasks(self) -> list[dict[str, str]]:
        """Return the tasks that the server loaded at startup."""
        tasks: list[dict[str, str]] = []
        while page := self._send_with_retries("GET", f"/tasks?offset={len(tasks)}"):
            tasks += page
        return tasks

    def submit(
        self, tasks: Iterable[str | dict[str, Any]], group_size: int | None = None, ids: Iterable[str] | None = None
    ) -> list[str]:
        """Queue a group for each task id or row in `tasks`, and return the group ids."""
        tasks = list(tasks)
        ids = [uuid.uuid4().hex for _ in tasks] if ids is None else list(ids)  # Makes retries idempotent.
        return self._send_with_retries("POST", "/groups", {"tasks": tasks, "group_size": group_size, "ids": ids})["ids"]

    def open_group(
        self,
        group_size: int | None = None,
        id: str | None = None,
        *,
        max_turns: int | None = None,
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """Open `group_size` episodes for agents that run elsewhere, and return the URLs and the `api_key` of each.

        An episode may make `max_turns` model calls. The group fails unless it is finished within `timeout` seconds.
        """
        id = uuid.uuid4().hex if id is None else id  # Makes retries idempotent.
        body = {"id": id, "group_size": group_size, "max_turns": max_turns, "timeout": timeout}
        return self._send_with_retries("POST", "/groups/open", body)

    def finish_episode(self, episode: Mapping[str, Any], reward: float, answer: str = "") -> None:
        """End `episode`, from `open_group`, with `reward`. The conversation of its `answer` becomes branch 0."""
        body = {"group_id": episode["group_id"], "index": episode["index"], "reward": float(reward), "answer": answer}
        self._send_with_retries("POST", "/episodes/finish", body)

    def stream(self) -> Iterator[dict[str, Any]]:
        """Yield an event for each group as it ends, until none is pending. Groups may be submitted during iteration."""
        while True:
            query = urlencode({"wait": 30} | ({"cursor": self.cursor} if self.cursor else {}))
            page = self._send_with_retries("GET", f"/events?{query}")
            if not page["events"] and not page["remaining"]:
                return
            for event in page["events"]:
                self.cursor = event["cursor"]
                yield event

    def cancel(self, ids: Iterable[str]) -> list[str]:
        """Cancel the groups in `ids`, and return the ids of those that were queued, running or open."""
        return self._send_with_retries("POST", "/groups/cancel", {"ids": list(ids)})["ids"]

    def update_weights(self, path: str | Path) -> int:
        """Load `path`, a safetensors file or directory on the server's disk, and return the new policy version."""
        return self._send_request("POST", "/weights", {"path": str(Path(path).absolute())}, timeout=None)["version"]

    def upload_weights(self, data: bytes) -> int:
        """Upload `data`, the contents of a safetensors file, and return the new policy version."""
        return self._send_request("PUT", "/weights", data, timeout=None)["version"]

    def _send_with_retries(self, method: str, path: str, body: Any = None) -> Any:
        for delay in _RETRY_DELAYS:
            with suppress(UnreachableError):
                return self._send_request(method, path, body)
            time.sleep(delay)
        return self._send_request(method, path, body)

    def _send_request(self, method: str, path: str, body: Any, timeout: float | None = 90) -> Any:
        headers = make_auth_headers(self._token)
        if isinstance(body, dict):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        connection_class = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        try:
            with closing(connection_class(self._url.netloc, timeout=timeout)) as connection:
                connection.request(method, self._url.path.rstrip("/") + path, body, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise UnreachableError(f"No response from {self._url.geturl()}: {error}") from None
        if response.status < 300:
            return json.loads(text)
        with suppress(ValueError, KeyError, TypeError):  # A proxy's error response may have another format.
            text = json.loads(text)["detail"]
        raise RequestRejectedError(response.status, text)
