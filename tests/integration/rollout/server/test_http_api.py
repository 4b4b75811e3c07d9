import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection, IncompleteRead
from itertools import compress
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest
import ray
import tiny
import uvicorn
from api_calls import expect_rejection, read_metric, send_request
from mock_endpoint import make_completion, make_error_response, serve_mock_endpoint
from processes import run_process, wait_until
from safetensors.torch import save

from envs.errors import RolloutError
from envs.quant_desk import QuantDesk
from envs.support import http_server
from rollout.client import Client, UnreachableError
from rollout.model.state_dict import get_untied_state_dict
from rollout.preflight import build_episode_runner
from rollout.proxy import handlers
from rollout.proxy.session import ProxySession
from rollout.server import app, event_queue, remote_groups, schemas
from rollout.server.agent_api import AGENT_PATH_PREFIX
from rollout.service import RolloutService
from rollout.settings import RolloutSettings

CONCURRENCY = 8
TOKEN = "a-token-for-tests"
REPLY = tiny.format_action(1)
CHAT = "/v1/chat/completions"
QUESTION, FOLLOW_UP = {"role": "user", "content": "One?"}, {"role": "user", "content": "Sure?"}


@contextmanager
def run_server(settings, runner, allowed_directories=()):
    with RolloutService(settings, runner=runner) as service, http_server.open_listener("127.0.0.1", 0) as listener:
        guard = http_server.RequestGuard(
            app.make_app(service, tiny.make_tasks(3, gold="4711"), allowed_directories),
            app.MAX_JSON_BYTES,
            app.MAX_UPLOAD_BYTES,
            exempt_prefixes=(AGENT_PATH_PREFIX,),
        )
        uvicorn_server = uvicorn.Server(uvicorn.Config(guard, log_level="warning"))
        thread = threading.Thread(target=uvicorn_server.run, args=([listener],))
        thread.start()
        yield SimpleNamespace(url=http_server.get_listener_url(listener), service=service, guard=guard)
        uvicorn_server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory, forked_workers):
    """Serve an environment that logs `(` on reset and `)` on close, and hangs in the reset of `endless*` tasks."""
    log_directory, allowed_directory = (
        tmp_path_factory.mktemp("log_directory"),
        tmp_path_factory.mktemp("allowed_directory"),
    )

    class RecordingQuantDesk(QuantDesk):
        def _log_marker(self, marker):
            with (log_directory / self._task.task_id).open("a") as file:
                file.write(marker)

        async def reset(self):
            self._log_marker("(")
            await asyncio.sleep(600 * self._task.task_id.startswith("endless"))
            return await super().reset()

        async def close(self):
            await asyncio.sleep(0)
            self._log_marker(")")

    def count_markers(task_id, marker):
        return (log_directory / task_id).read_text().count(marker) if (log_directory / task_id).exists() else 0

    policy = {"model": tiny_model, "backend": "scripted", "replies": [tiny.format_action(1)]}
    settings = RolloutSettings(policy=policy, group_size=2, concurrency=CONCURRENCY)
    runner = replace(build_episode_runner(settings), make_env=RecordingQuantDesk)
    with run_server(settings, runner, [allowed_directory]) as state:
        state.allowed_directory, state.count_markers = allowed_directory, count_markers
        yield state


@pytest.fixture
def client(server):
    yield Client(server.url)
    assert read_metric(server.url, "unfinished_groups") == read_metric(server.url, "events") == 0


def make_row(task_id, **fields):
    return {"id": task_id, "question": "One?", "answer": 1} | fields


def test_finished_event_has_tokens_mask_logprobs_and_messages(server, client):
    assert [task["task_id"] for task in client.tasks()] == ["t0", "t1", "t2"]
    assert "4711" not in str(client.tasks())
    assert client.submit(["t0", {" Question": "One?", "ANSWER": 1}], 3, ["named", "inline"]) == ["named", "inline"]
    events = {event["id"]: schemas.Event(**event) for event in client.stream()}
    assert [(episode.reward, len(episode.turns)) for episode in events["inline"].episodes] == [(1, 1)] * 3
    episode, tokenizer = events["named"].episodes[0], tiny.make_tokenizer()
    sampled = [token for token, trained in zip(episode.tokens, episode.mask, strict=True) if trained]
    assert tokenizer.decode(sampled) == f"{tiny.format_action(1)}<|im_end|>" * 3
    assert sampled == [token for turn in episode.turns for token in episode.tokens[turn.start : turn.end]]
    assert (len(episode.logprobs), episode.reward, episode.stop_reason) == (len(episode.tokens), 0, "done")
    assert episode.messages[-1] == {"role": "assistant", "content": tiny.format_action(1)}
    assert read_metric(server.url, "sampled_tokens_total") > 0


def test_failed_group_yields_event_with_its_error(client):
    client.submit([make_row("long", question="word " * 1000)])
    [event] = client.stream()
    assert (event["status"], event["episodes"]) == ("failed", [])
    assert "Task long" in event["error"]


def test_retried_submission_runs_once(server, client):
    for event_count in (1, 0):
        for _ in range(2):
            client.submit([make_row("retried")], ids=["retried"])
        assert len(list(client.stream())) == event_count
    assert server.count_markers("retried", "(") == 2
    with expect_rejection(409, "different task or group_size"):
        client.submit(["t0", "t1"], ids=["new", "retried"])


def test_stream_resumes_without_loss_or_duplicates(server, client, monkeypatch):
    ids, events, cursor = client.submit(["t0"] * 10), [], None
    for _ in range(5):
        events.append(next(Client(server.url, cursor).stream()))
        cursor = events[-1]["cursor"]
    client.cursor, responses, send_original = cursor, [], client._send_request

    def drop_alternate_responses(*arguments):
        responses.append(send_original(*arguments))
        if len(responses) % 2:
            raise UnreachableError("response dropped")
        return responses[-1]

    monkeypatch.setattr(client, "_send_request", drop_alternate_responses)
    assert sorted(event["id"] for event in [*events, *client.stream()]) == sorted(ids)
    for invalid_cursor, status, cause in [
        (cursor, 410, "a later cursor"),
        ("0" * 12 + "-1", 410, "another server process"),
        (cursor + "000", 422, "beyond the last event"),
        ("nonsense", 422, "query.cursor"),
    ]:
        with expect_rejection(status, cause):
            next(Client(server.url, invalid_cursor).stream())


def test_cancelled_group_stops_and_frees_its_slots(server, client):
    running, queued, other = client.submit([make_row("endless"), make_row("endless queued"), "t0"], CONCURRENCY)
    wait_until(lambda: server.count_markers("endless", "(") == CONCURRENCY)
    assert client.cancel([queued, "unknown"]) == [queued]
    assert client.cancel([running, queued]) == [running]
    statuses = [(event["id"], event["status"]) for event in client.stream()]
    assert statuses == [(queued, "cancelled"), (running, "cancelled"), (other, "finished")]
    wait_until(lambda: server.count_markers("endless", ")") == CONCURRENCY)
    assert server.count_markers("endless queued", "(") == 0
    assert server.service.dispatcher._free_capacity == CONCURRENCY


def test_stalled_reader_pauses_sampling_with_bounded_memory(server, client, monkeypatch):
    monkeypatch.setattr(event_queue, "MAX_EVENT_BYTES", limit := 2**19)
    task, process = make_row("stalled", question="word " * 200), psutil.Process()
    ids = client.submit([task] * schemas.MAX_GROUPS, 4)
    wait_until(lambda: read_metric(server.url, "event_bytes") >= limit)
    buffered_count = read_metric(server.url, "events")
    wait_until(lambda: server.count_markers("stalled", ")") == 4 * buffered_count + CONCURRENCY)
    initial_rss = process.memory_info().rss
    for _ in range(100):
        response = send_request(server.url, "POST", "/groups", {"tasks": [make_row("more", question="x" * 2**20)]})
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert process.memory_info().rss - initial_rss < 40 * 2**20
    assert (read_metric(server.url, "events"), server.count_markers("stalled", "(")) == (
        buffered_count,
        4 * buffered_count + CONCURRENCY,
    )
    assert read_metric(server.url, "event_bytes") < 1.2 * limit
    client.cancel(ids)
    assert sorted(event["id"] for event in client.stream()) == sorted(ids)


def test_queue_rejects_tasks_beyond_its_byte_limit(client, monkeypatch):
    monkeypatch.setattr(event_queue, "MAX_TASK_BYTES", 2000)
    task = make_row("heavy", question="x" * 1000)
    with expect_rejection(413, "one submission"):
        client.submit([task] * 2)
    client.submit([task])
    with expect_rejection(429, "queue is full"):
        client.submit([task])
    list(client.stream())
    client.submit([task])
    list(client.stream())


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tasks": ["t0"], "group_size": 10**9}, "group_size"),
        ({"tasks": ["t0"], "env": {"name": "mine.py:Env"}}, "Extra inputs"),
        ({"tasks": ["t0", "t9"]}, "tasks.1: the server has no task 't9'"),
        ({"tasks": ["t0", "t1"], "ids": ["a", "a"]}, "one unique id"),
        ({"tasks": [{"answer": 1}]}, "no prompt"),
        ({"tasks": [make_row("x", grader="mine.py:grade")]}, "tasks.0"),
        ({"tasks": [make_row("x", grader={"type": "os:system"})]}, "tasks.0"),
        ({"tasks": [make_row("\ud800")]}, "lone surrogate"),
        ('{"tasks": ["t0"], "group_size": NaN}', "not valid JSON"),
        (b"\xff", "decode"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_invalid_submission_is_rejected_atomically(server, client, body, cause):
    response = send_request(server.url, "POST", "/groups", body)
    assert response.status == 422
    assert cause in json.loads(response.text)["detail"]


def test_oversized_and_cross_origin_requests_are_rejected(server, client):
    with expect_rejection(413, "at most 16,777,216 bytes"):
        client.submit([make_row("x", question="x" * app.MAX_JSON_BYTES)])
    assert send_request(server.url, "POST", "/groups", iter([b" " * 2**20] * 17)).status == 413
    assert (
        send_request(server.url, "PUT", "/weights", **{"Content-Length": str(app.MAX_UPLOAD_BYTES + 1)}).status == 413
    )
    assert send_request(server.url, "POST", "/groups", {"tasks": ["t0"]}, Origin="http://page.test").status == 403
    assert [send_request(server.url, "GET", path).status for path in ("/openapi.json", "/docs", "/redoc")] == [
        200,
        404,
        404,
    ]


def test_weights_load_from_allowed_directory_or_upload(server, client, tiny_model):
    model, version = tiny.make_model(seed=1), client.policy()["version"]
    model.save_pretrained(server.allowed_directory / "model")
    with expect_rejection(403, "--allow"):
        client.update_weights(tiny_model)
    with expect_rejection(422, "cannot be read"):
        client.upload_weights(b" " * (app.MAX_JSON_BYTES + 1))
    assert client.update_weights(server.allowed_directory / "model") == version + 1
    assert client.upload_weights(save(get_untied_state_dict(model))) == version + 2
    client.submit(["t0"], 1)
    [event] = client.stream()
    assert {turn["first_version"] for turn in event["episodes"][0]["turns"]} == {version + 2}


def test_server_handles_other_requests_during_weight_update(server, client, monkeypatch):
    barrier, data = threading.Barrier(2, timeout=60), save(get_untied_state_dict(tiny.make_model()))
    monkeypatch.setattr(server.service, "update_weights", lambda _: (barrier.wait(), barrier.wait()))
    with ThreadPoolExecutor() as threads:
        update = threads.submit(client.upload_weights, data)
        barrier.wait()
        client.submit(["t0"])
        assert len(list(client.stream())) == 1
        with expect_rejection(429, "Another weight update"):
            client.upload_weights(data)
        barrier.wait()
        update.result()


def test_failed_service_returns_503(server, client, monkeypatch):
    assert send_request(server.url, "GET", "/health").status == 200
    monkeypatch.setattr(server.service._workers, "_failure", RolloutError("every worker died"))
    assert send_request(server.url, "GET", "/health").status == 503
    with expect_rejection(503, "every worker died"):
        client.submit(["t0"])


def test_client_imports_no_slow_library():
    run_process(
        sys.executable, "-c", "import sys, rollout.client; assert not {'ray', 'torch', 'numpy'} & sys.modules.keys()"
    )


@contextmanager
def require_token(server):
    """Yield a client of `server`, which requires a token during the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server.guard, "_token", TOKEN)
        patch.setenv("ROLLOUT_TOKEN", TOKEN)
        yield Client(server.url)
    assert [read_metric(server.url, name) for name in ("open_episodes", "unfinished_groups", "events")] == [0, 0, 0]


@pytest.fixture
def caller(server):
    with require_token(server) as client:
        yield client


@contextmanager
def pause_sampling(server):
    [replica] = server.service.replicas
    ray.get(replica.set_paused.remote(True))
    yield
    ray.get([replica.set_paused.remote(False) for replica in server.service.replicas])


def count_running_calls(server):
    return sum(replica.episode_count for replica in server.service.policy_pool.ready_actors)


def send_agent_request(episode, path=CHAT, body=None, method="POST", **headers):
    body = {"messages": [QUESTION]} if body is None else body
    headers["Authorization"] = f"Bearer {episode['api_key']}"
    return send_request(episode["anthropic_base_url"], method, path, body, **headers)


def start_agent_request(episode, **fields):
    """Send a model call, and return its connection without reading the response."""
    connection = HTTPConnection(episode["anthropic_base_url"].removeprefix("http://"), timeout=60)
    connection.request("POST", CHAT, json.dumps({"messages": [QUESTION]} | fields), {"x-api-key": episode["api_key"]})
    return closing(connection)


def read_episodes(client):
    [event] = client.stream()
    assert (event["status"], event["error"]) == ("finished", None)
    return schemas.Event(**event).episodes


def test_official_clients_drive_remote_episodes_with_exact_tokens(caller):
    first, second = caller.open_group()
    with openai.OpenAI(base_url=first["base_url"], api_key=first["api_key"]) as agent:
        assert len(agent.models.list().data) == 1
        reply = agent.chat.completions.create(model="any", messages=[QUESTION]).choices[0].message
        subagent_response = agent.responses.create(model="any", input="A subtask.", max_output_tokens=2)
        with agent.chat.completions.stream(model="any", messages=[QUESTION, reply, FOLLOW_UP]) as stream:
            assert stream.get_final_completion().choices[0].message.content == REPLY
    with (
        anthropic.Anthropic(base_url=second["anthropic_base_url"], api_key=second["api_key"]) as agent,
        agent.messages.stream(model="any", max_tokens=99, messages=[QUESTION]) as stream,
    ):
        assert stream.get_final_text() == REPLY
    caller.finish_episode(second, -2.5)
    caller.finish_episode(first, 1, subagent_response.output_text)

    branched, linear = read_episodes(caller)
    assert [(episode.reward, episode.correct) for episode in (branched, linear)] == [(1, True), (-2.5, False)]
    assert [(turn.branch, turn.message_index) for turn in branched.turns] == [(1, 1), (0, 1), (1, 3)]
    assert (linear.branches, linear.turns[0].reward) == ([], -2.5)
    [conversation], decode = branched.branches, tiny.make_tokenizer().decode
    assert conversation.tokens[: branched.turns[0].end] == linear.tokens
    assert [message["content"] for message in conversation.messages] == ["One?", REPLY, "Sure?", REPLY]
    assert [decode(list(compress(branch.tokens, branch.mask))) for branch in (branched, conversation)] == [
        subagent_response.output_text,
        f"{REPLY}<|im_end|>" * 2,
    ]


def test_remote_agent_gets_the_token_limit_for_free_text(server):
    assert (server.service.runner.max_tokens, remote_groups._build_agent_runner(server.service).max_tokens) == (
        128,
        1024,
    )


def test_opening_requires_a_server_token(client):
    with expect_rejection(403, "ROLLOUT_TOKEN"):
        client.open_group()


def test_episode_key_gives_access_only_to_its_model_calls(server, caller):
    first, second = caller.open_group()
    schema = json.loads(send_request(server.url, "GET", "/openapi.json", Authorization=f"Bearer {TOKEN}").text)
    assert {"/groups/open", "/episodes/finish"} <= schema["paths"].keys()
    for path in schema["paths"].keys() - {"/health"}:
        for method in schema["paths"][path]:
            assert send_agent_request(first, path, "", method.upper()).status == 401
    assert send_agent_request(first, "/v1/events", "", "GET").status == 404
    assert send_agent_request(first, Origin="http://page.test").status == 403
    assert send_agent_request(first | {"api_key": TOKEN}).status == 401
    response_id = json.loads(send_agent_request(first, "/v1/responses", {"input": "One?"}).text)["id"]
    continuation = {"input": "Sure?", "previous_response_id": response_id}
    assert [send_agent_request(item, "/v1/responses", continuation).status for item in (first, second)] == [200, 400]
    caller.finish_episode(first, 1)
    assert [send_agent_request(episode).status for episode in (first, second)] == [401, 200]
    caller.finish_episode(second, 0)
    assert [len(episode.turns) for episode in read_episodes(caller)] == [2, 1]


def test_retried_open_and_finish_count_once(caller):
    episodes = caller.open_group(2, "retried open")
    assert caller.open_group(2, "retried open") == episodes
    with expect_rejection(409, "group_size"):
        caller.open_group(3, "retried open")
    with expect_rejection(409, "different task"):
        caller.submit(["t0"], 2, ["retried open"])
    for episode in episodes:
        send_agent_request(episode)
        caller.finish_episode(episode, 0.5)
        caller.finish_episode(episode, 0.5)
        with expect_rejection(409, "different reward"):
            caller.finish_episode(episode, 1)
    assert [episode.reward for episode in read_episodes(caller)] == [0.5, 0.5]
    caller.finish_episode(episodes[0], 0.5)
    with expect_rejection(410, "is not open"):
        caller.open_group(2, "retried open")
    assert list(caller.stream()) == []


def test_rejected_finish_leaves_the_episode_open(server, caller):
    [episode] = caller.open_group(1, "invalid", max_turns=1)
    assert send_agent_request(episode, body=iter([b" " * 2**20] * 17)).status == 413
    assert send_agent_request(episode, body="", **{"Content-Length": str(handlers.MAX_BODY_BYTES + 1)}).status == 413
    with expect_rejection(409, "no completed model call.*at most 16,777,216 bytes"):
        caller.finish_episode(episode, 1)
    assert [send_agent_request(episode).status for _ in range(2)] == [200, 400]
    for reward in ("NaN", "-Infinity", "1e999", "1" + "0" * 400, "null", '"1"', "true"):
        body = f'{{"group_id": "invalid", "index": 0, "reward": {reward}}}'
        assert send_request(server.url, "POST", "/episodes/finish", body, Authorization=f"Bearer {TOKEN}").status == 422
    with expect_rejection(422, "index must be below"):
        caller.finish_episode(episode | {"index": 1}, 1)
    caller.finish_episode(episode, 0)
    assert [(episode.reward, episode.stop_reason) for episode in read_episodes(caller)] == [(0, "max_turns")]


def test_unfinished_group_expires(caller):
    [episode] = caller.open_group(1, timeout=0.01)
    [event] = caller.stream()
    assert (event["status"], event["episodes"], "timeout (0.01 s)" in event["error"]) == ("failed", [], True)
    assert send_agent_request(episode).status == 401
    with expect_rejection(410, "expired"):
        caller.finish_episode(episode, 1)


def test_open_episodes_and_unread_events_are_bounded(caller, monkeypatch):
    monkeypatch.setattr(remote_groups, "MAX_OPEN_EPISODES", 3)
    caller.open_group(2, "first open")
    with expect_rejection(429, "2 episodes"):
        caller.open_group(2, "second open")
    caller.cancel(["first open"])
    monkeypatch.setattr(event_queue, "MAX_EVENT_BYTES", 1)
    with expect_rejection(429, "read the events"):
        caller.open_group(2, "second open")
    assert len(list(caller.stream())) == 1
    caller.open_group(2, "second open")
    assert caller.cancel(["first open", "second open"]) == ["second open"]
    assert [event["status"] for event in caller.stream()] == ["cancelled"]


@pytest.mark.parametrize("phase", ["before headers", "stream", "body"])
def test_cancelling_stops_a_running_call(server, caller, monkeypatch, phase):
    if phase != "before headers":
        monkeypatch.setattr(handlers, "HEADER_DELAY_SECONDS", 0)
    [episode] = caller.open_group(1)
    with pause_sampling(server), start_agent_request(episode, stream=phase == "stream") as connection:
        wait_until(lambda: count_running_calls(server))
        assert caller.cancel([episode["group_id"]]) == [episode["group_id"]]
        response = connection.getresponse()
        assert response.status == (410 if phase == "before headers" else 200)
        if phase == "body":
            with pytest.raises(IncompleteRead):
                response.read()
        else:
            assert b"episode_ended" in response.read()
        wait_until(lambda: not count_running_calls(server))
    assert [event["status"] for event in caller.stream()] == ["cancelled"]


def test_disconnected_call_answers_its_retry(server, caller, monkeypatch):
    disconnected, mark_undelivered = threading.Event(), ProxySession.mark_undelivered
    monkeypatch.setattr(ProxySession, "mark_undelivered", lambda *args: (mark_undelivered(*args), disconnected.set()))
    [episode] = caller.open_group(1)
    with pause_sampling(server):
        with start_agent_request(episode):
            wait_until(lambda: count_running_calls(server))
        assert disconnected.wait(60)
    assert send_agent_request(episode).status == 200
    caller.finish_episode(episode, 1)
    assert len(read_episodes(caller)[0].turns) == 1


def test_call_survives_a_weight_update_and_its_replicas_death(server, caller, monkeypatch):
    monkeypatch.setattr(handlers, "HEADER_DELAY_SECONDS", 0)
    [episode] = caller.open_group(1)
    send_agent_request(episode)
    messages = [QUESTION, {"role": "assistant", "content": REPLY}, FOLLOW_UP]
    with pause_sampling(server), start_agent_request(episode, messages=messages) as connection:
        response = connection.getresponse()
        assert response.read(1) == b"\n"  # The keep-alive arrives before the reply exists.
        version = caller.upload_weights(save(get_untied_state_dict(tiny.make_model())))
        ray.kill(server.service.replicas[0])
        assert json.load(response)["choices"][0]["message"]["content"] == REPLY
    caller.finish_episode(episode, 1)
    [result] = read_episodes(caller)
    assert [(turn.branch, turn.first_version) for turn in result.turns] == [(0, version - 1), (0, version)]


@pytest.fixture(scope="module")
def endpoint_server(server):
    """Serve a mixture with an agent on an endpoint. It joins the Ray of `server`."""

    async def run_agent(base_url, api_key):
        import aiohttp

        async with aiohttp.ClientSession(headers={"x-api-key": api_key}) as http:
            for content in ("A subtask.", "One?"):
                await http.post(f"{base_url}/chat/completions", json={"messages": [QUESTION | {"content": content}]})
        return "1"

    with serve_mock_endpoint(lambda _: make_completion("1")) as endpoint:
        mixture = [{"label": "desk"}, {"label": "agent", "name": "agent", "agent": run_agent}]
        settings = RolloutSettings(policy={"base_url": endpoint.url, "model": "m"}, env={"mixture": mixture})
        with run_server(settings, build_episode_runner(settings)) as state:
            state.endpoint = endpoint
            yield state


def test_agent_episode_of_a_mixture_has_all_its_branches(endpoint_server):
    client = Client(endpoint_server.url)
    client.submit([make_row("x", label="agent")], 1)
    [episode] = read_episodes(client)
    assert (episode.reward, [turn.branch for turn in episode.turns]) == (1, [1, 0])
    assert [branch.messages[0]["content"] for branch in (episode, *episode.branches)] == ["One?", "A subtask."]


def test_remote_episode_on_an_endpoint_has_messages(endpoint_server):
    with require_token(endpoint_server) as caller:
        [episode] = caller.open_group(1)
        send_agent_request(episode)
        caller.finish_episode(episode, 0.25)
        [result] = read_episodes(caller)
    assert (result.reward, result.tokens, result.mask) == (0.25, [], [])
    assert result.messages == [QUESTION, {"role": "assistant", "content": "1"}]


def test_policy_failure_fails_the_group_without_a_reward(endpoint_server, monkeypatch):
    with require_token(endpoint_server) as caller:
        first, second = caller.open_group(2)
        assert [send_agent_request(episode).status for episode in (first, second)] == [200, 200]
        caller.finish_episode(first, 1)
        monkeypatch.setattr(endpoint_server.endpoint, "handle_request", lambda _: make_error_response(401, "revoked"))
        response = send_agent_request(second)
        assert (response.status, "revoked" in response.text) == (410, False)
        with expect_rejection(410, "failed"):
            caller.finish_episode(second, 0)
        [event] = caller.stream()
    assert (event["status"], event["episodes"], "401" in event["error"]) == ("failed", [], True)
