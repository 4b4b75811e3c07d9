import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
from repository import ROOT
from scripted_episodes import create_runner, get_contents, make_tool_completion, run_episodes, run_task

from envs.errors import InputError, RolloutError

GUESS = f"{ROOT}/examples/guess.py:Guess"
EMPTY = {"results": [], "answers": [], "infoboxes": [], "unresponsive_engines": []}
RESULTS = [{"title": f"Title {index}", "url": f"https://example.org/{index}", "content": "Text"} for index in range(20)]


class SearxngHandler(BaseHTTPRequestHandler):
    """A mock of SearXNG, which checks the format first and the query second."""

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.queries += form.get("q", [])
        if self.path != "/search" or form["format"][0] not in self.server.formats:
            status, body = 403, "Forbidden"
        else:
            status, body = self.server.response if "q" in form else (400, {"error": "No query"})
        if status is None:
            self.rfile.read(body)  # A size of 1 blocks until the client disconnects.
            return
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def searxng():
    with ThreadingHTTPServer(("127.0.0.1", 0), SearxngHandler) as server:
        server.formats, server.queries, server.url = ["html", "json"], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run_search(searxng, query, name=GUESS, **settings):
    completion = make_tool_completion(("web_search", {"query": query}))
    [episode] = run_episodes(completion, name=name, search_url=searxng.url, max_turns=1, **settings)
    return get_contents(episode, "tool")[0]


@pytest.mark.parametrize("settings", [{}, {"name": "coding", "tasks": ROOT / "examples/coding.jsonl"}])
def test_search_returns_answers_and_top_results(searxng, settings):
    answers, engines = [{"answer": "42"}, "43"], [["brave", "timeout"]]
    searxng.response = 200, EMPTY | {"results": RESULTS, "answers": answers, "unresponsive_engines": engines}
    entries = run_search(searxng, "!!g a&b=é", **settings).split("\n\n")
    assert entries[:3] == ["42", "43", "Title 0\nhttps://example.org/0\nText"]
    assert (len(entries), searxng.queries) == (10, ["a&b=é"])


@pytest.mark.parametrize(
    ("query", "response", "expected"),
    [
        ("xyzzy", (200, EMPTY), "No results."),
        (" ", None, "Error: query has no search terms"),
        ("a", (400, {"error": "Invalid value"}), "Error: Invalid value"),
    ],
)
def test_bad_query_is_a_tool_result(searxng, query, response, expected):
    searxng.response = response
    assert run_search(searxng, query) == expected


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, EMPTY | {"unresponsive_engines": [["google", "Suspended: CAPTCHA"]]}), r"google \(Suspended"),
        ((429, "Too Many Requests"), "server.limiter"),
        ((500, {"error": "search error"}), "status 500"),
        ((302, ""), "status 302"),
        ((200, "<html>"), "did not return SearXNG's JSON"),
        ((200, []), "no search results"),
        ((None, 0), "disconnected"),
        ((None, 1), r"within env.limits.seconds \(2 s\)"),
    ],
)
def test_outage_fails_the_episode(searxng, response, message):
    runner, tasks = create_runner(name=GUESS, search_url=searxng.url, limits={"seconds": 2})
    searxng.response = response
    with pytest.raises(RolloutError, match=message):
        run_task(runner, tasks[0], make_tool_completion(("web_search", {"query": "a"})))


def test_disabled_json_format_is_reported_at_startup(searxng):
    searxng.formats = ["html"]
    with pytest.raises(InputError, match=r"env\.search_url: .*403.*search\.formats"):
        create_runner(name=GUESS, search_url=searxng.url)


def test_search_is_off_by_default():
    assert run_episodes("1", name=GUESS)[0].tools == []
