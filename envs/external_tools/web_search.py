"""The `web_search` tool, on the JSON API of SearXNG. Its docstring and results are model input."""

import functools
from typing import Any

import aiohttp

from envs.errors import InputError, RolloutError
from envs.function_tools import FunctionTool
from envs.messages import ToolCall
from envs.support.coroutines import get_semaphore, run_in_thread
from envs.tools import InvalidCallError, ToolError, ToolSource

_MAX_RESULTS = 8
_MAX_CONCURRENT_QUERIES = 16
_STATUS_HINTS = {
    403: " Add json to search.formats in its settings.yml.",
    429: " Set server.limiter to false in its settings.yml.",
}


def load_web_search(url: str, timeout: float) -> ToolSource:
    """Verify that SearXNG serves JSON at `url`. It checks the format before the query, so no engine is contacted."""
    try:
        run_in_thread(_send_query(url, timeout, ""))
    except RolloutError as error:
        raise InputError(str(error)) from None
    return functools.partial(WebSearch, url, timeout)


async def web_search(url: str, timeout: float, query: str) -> str:
    """Search the web, and return the title, URL and snippet of the top results.

    Args:
        query: The search terms.
    """
    # SearXNG responds to a word such as !!g with a redirect to another site.
    if not (query := " ".join(word for word in query.split() if not word.startswith("!!"))):
        raise InvalidCallError("query has no search terms")
    async with get_semaphore(url, _MAX_CONCURRENT_QUERIES):
        response = await _send_query(url, timeout, query)
    if "error" in response:
        raise ToolError(response["error"])
    # Older releases return each answer as a string.
    answers = [item.get("answer") if isinstance(item, dict) else item for item in response.get("answers", ())]
    entries = [[answer] for answer in answers]
    entries += [[box.get("infobox"), box.get("id"), box.get("content")] for box in response.get("infoboxes", ())]
    entries += [
        [item.get("title"), item.get("url"), item.get("content")] for item in response["results"][:_MAX_RESULTS]
    ]
    text = "\n\n".join("\n".join(map(str, filter(None, entry))) for entry in entries if any(entry))
    if not text and (engines := response.get("unresponsive_engines")):
        failures = ", ".join(f"{name} ({reason})" for name, reason in engines)
        raise RolloutError(f"env.search_url: {url} returned no results, and these engines failed: {failures}")
    return text or "No results."


_TOOL = FunctionTool("web_search", web_search, bound_parameter_count=2)


class WebSearch:
    """The `ToolSession` of `web_search`."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self.tools = [(_TOOL.schema, self._run_call)]

    async def close(self) -> None:
        """Do nothing, since no connection outlives a query."""

    async def _run_call(self, call: ToolCall) -> str:
        return await web_search(self._url, self._timeout, **_TOOL.validate_arguments(call))


async def _send_query(url: str, timeout: float, query: str) -> dict[str, Any]:
    """Return SearXNG's results for `query`, or its `error` for an invalid one. Raise `RolloutError` for an outage."""
    try:
        async with aiohttp.request(
            "POST",
            f"{url}/search",
            data={"q": query.encode(errors="replace").decode(), "format": "json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(timeout),
        ) as response:
            status = response.status
            body: Any = await response.json() if status in (200, 400) else None
            match status, body:
                case (200, {"results": list()}) | (400, {"error": str()}):
                    return body
            cause = f"responded with HTTP status {status} and no search results.{_STATUS_HINTS.get(status, '')}"
    except TimeoutError:
        cause = f"did not respond within env.limits.seconds ({timeout:g} s)"
    except (aiohttp.ClientError, ValueError) as error:
        cause = f"did not return SearXNG's JSON: {error}"
    raise RolloutError(f"env.search_url: {url} {cause}")
