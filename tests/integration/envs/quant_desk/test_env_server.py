"""The OpenEnv protocol of `rollout serve-env`, on a real process."""

import json
from dataclasses import replace
from socket import create_connection

import pytest
from processes import ROLLOUT, run_process
from quant_desk_server import TASKS, run_server, send_message
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK, InvalidStatus

from envs.errors import InputError
from envs.messages import Message
from envs.quant_desk.server.app import MAX_BYTES, create_app
from envs.quant_desk.server.catalog import TaskCatalog
from envs.quant_desk.server.schemas import TaskSelector
from envs.tasks import Task, write_tasks

SECRETS = ("7391.25", "0.0123", "rel_tol", "zebra", "quagga", "grader", '"gold"')
CUSTOM_TASKS = [
    Task(task_id="number", prompt="How much?", gold="7391.25", grader={"type": "num", "rel_tol": 0.0123}),
    Task(
        task_id="animal",
        split="test",
        prompt="Which?",
        gold="zebra",
        grader={"type": "choice", "options": ["zebra", "quagga"]},
    ),
    Task(
        task_id="chat",
        split="dev",
        prompt="And doubled?",
        gold="8",
        history=(Message("user", "2 + 2?"), Message("assistant", "4")),
    ),
]
NOT_JSON = ["", "{", "NaN", b"\xff\x00", '"\\ud800"', "[" * 100_000, "9" * 100_000]


@pytest.fixture(scope="module")
def server():
    with run_server() as server:
        yield server


@pytest.fixture(scope="module")
def custom_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("custom") / "tasks.jsonl"
    write_tasks(CUSTOM_TASKS, path)
    path.write_text(path.read_text().replace('"prompt":', '"brief":'))
    with run_server("--env.tasks", path, "--env.columns.prompt", "brief", "--env.attempts", 4) as server:
        yield server


@pytest.fixture
def websocket(server):
    with server.open_websocket() as websocket:
        yield websocket


def test_episode_sends_prompt_once_and_ends_on_correct_answer(websocket):
    task = TASKS[0]
    assert send_message(websocket, "reset", task_id=task.task_id, episode_id="e1") == {
        "observation": {"prompt": task.prompt},
        "reward": None,
        "done": False,
        "metadata": {"task_id": task.task_id},
    }
    assert send_message(websocket, "step", answer="no") == {
        "observation": {"feedback": "Incorrect. Try a different answer."},
        "reward": 0,
        "done": False,
    }
    assert send_message(websocket, "step", answer=task.gold, metadata={}) == {
        "observation": {},
        "reward": 1,
        "done": True,
    }
    assert send_message(websocket, "state") == {
        "episode_id": "e1",
        "step_count": 2,
        "task_id": task.task_id,
        "done": True,
    }
    assert send_message(websocket, "step", answer=task.gold)["code"] == "EXECUTION_ERROR"
    websocket.send('{"type": "close"}')
    with pytest.raises(ConnectionClosedOK):
        websocket.recv()


def test_step_reward_is_attempt_score_and_last_reward_is_best_score(custom_server):
    with custom_server.open_websocket() as websocket:
        send_message(websocket, "reset", task_id="number")
        steps = [send_message(websocket, "step", answer=answer) for answer in ("7000", "1", "no", "no")]
    assert [(step["reward"], step["done"]) for step in steps] == [(0.5, False), (0.2, False), (0, False), (0.5, True)]


def test_connections_do_not_share_episode(server, websocket):
    with server.open_websocket() as other_websocket:
        send_message(websocket, "reset", seed=0)
        assert send_message(other_websocket, "step", answer=TASKS[0].gold)["code"] == "EXECUTION_ERROR"
        send_message(other_websocket, "reset", seed=1)
        assert send_message(websocket, "step", answer=TASKS[0].gold)["reward"] == 1
        assert send_message(other_websocket, "step", answer=TASKS[1].gold)["reward"] == 1


def test_reset_selects_task_by_id_then_index_then_seed(websocket):
    def select_task_id(**data):
        return send_message(websocket, "reset", **data)["metadata"]["task_id"]

    ids = [task.task_id for task in TASKS]
    assert [select_task_id(seed=seed) for seed in range(72)] == ids * 2
    assert select_task_id(seed=10**30) == ids[10**30 % 36]
    assert select_task_id(task_id=ids[3], index=4, seed=5) == ids[3]
    assert select_task_id(split="train", index=4, seed=5, other="ignored") == ids[4]
    assert select_task_id() in ids


@pytest.mark.parametrize(
    ("data", "code"),
    [
        ({"task_id": "nope", "seed": 0}, "EXECUTION_ERROR"),
        ({"task_id": ""}, "EXECUTION_ERROR"),
        ({"index": 36}, "EXECUTION_ERROR"),
        ({"split": "nope"}, "EXECUTION_ERROR"),
        ({"task_id": 3}, "VALIDATION_ERROR"),
        ({"seed": -1}, "VALIDATION_ERROR"),
        ({"seed": True}, "VALIDATION_ERROR"),
    ],
)
def test_failed_reset_ends_previous_episode(websocket, data, code):
    send_message(websocket, "reset", seed=0)
    assert send_message(websocket, "reset", **data)["code"] == code
    assert send_message(websocket, "step", answer=TASKS[0].gold)["code"] == "EXECUTION_ERROR"


def test_malformed_messages_keep_connection_and_episode_open(websocket):
    actions = [{}, None, [], "6", {"answer": 6}, {"answer": None}, {"answer": "6", "x" * 50_000: 1}]
    cases = {
        "INVALID_JSON": NOT_JSON,
        "UNKNOWN_TYPE": ["{}", '{"type": "dance"}', '{"type": ["step"]}', '{"type": {}}', b'{"type": null}'],
        "VALIDATION_ERROR": ["[]", "null", "3", '{"type": "step"}']
        + [json.dumps({"type": "step", "data": action}) for action in actions],
    }
    send_message(websocket, "reset", seed=0)
    for code, frames in cases.items():
        for frame in frames:
            websocket.send(frame)
            response = json.loads(text := websocket.recv())
            assert (response["type"], response["data"]["code"]) == ("error", code), frame[:60]
            assert len(text) < 500
    assert send_message(websocket, "step", answer=6)["message"] == "answer: Input should be a valid string"
    assert send_message(websocket, "state")["step_count"] == 0
    assert send_message(websocket, "step", answer=TASKS[0].gold)["reward"] == 1


def test_server_stays_healthy_after_abrupt_disconnects(server):
    with server.open_websocket() as websocket:
        for _ in range(50):
            websocket.send('{"type": "reset"}')
        websocket.socket.shutdown(2)
    for path in ("/mcp", "/step"):
        with create_connection(server.host.split(":")) as tcp_socket:
            tcp_socket.sendall(f"POST {path} HTTP/1.1\r\nHost: {server.host}\r\nContent-Length: 99\r\n\r\n{{".encode())
    assert server.send_request("/health") == (200, {"status": "healthy"})


def test_http_step_grades_one_attempt_at_selected_task(server):
    status, reset = server.send_request("/reset", method="POST")
    [task] = [task for task in TASKS if task.task_id == reset["metadata"]["task_id"]]
    assert (status, reset["observation"], reset["reward"]) == (200, {"prompt": task.prompt}, None)
    correct_step = {"action": {"answer": task.gold}}
    status, response = server.send_request("/step", correct_step | reset["metadata"])
    assert (status, response) == (200, {"observation": {}, "reward": 1, "done": True})
    assert server.send_request("/step", {"action": {"answer": "no"}, "seed": 0})[1] == {
        "observation": {},
        "reward": 0,
        "done": True,
    }
    status, error_body = server.send_request("/step", correct_step)
    assert status == 400 and "task_id" in error_body["detail"]
    assert server.send_request("/step", correct_step | {"task_id": "nope"})[0] == 404
    assert server.send_request("/reset", {"task_id": "nope"})[0] == 404
    assert server.send_request("/state")[1] == {"episode_id": None, "step_count": 0, "task_id": None, "done": False}


def test_http_rejects_bodies_that_cannot_be_serialized(server):
    actions = ['{"answer": NaN}', '{"answer": "\\ud800"}', '{"answer": "1", "\\ud800": 1}']
    for body in [*NOT_JSON, '{"task_id": "\\ud800"}', *(f'{{"action": {action}}}' for action in actions)]:
        body = body if isinstance(body, bytes) else body.encode()
        assert server.send_request("/step", body)[0] in (400, 422), body[:60]
        assert server.send_request("/reset", body)[0] < 500, body[:60]
        assert "error" in server.send_request("/mcp", body)[1]


def test_action_schema_has_one_string_and_docs_pages_are_disabled(server):
    action = server.send_request("/schema")[1]["action"]
    assert list(action["properties"]) == action["required"] == ["answer"]
    assert (action["properties"]["answer"]["type"], action["additionalProperties"]) == ("string", False)
    assert server.send_request("/docs")[0] == server.send_request("/redoc")[0] == 404


def test_mcp_lists_no_tools(server, websocket):
    request = {"jsonrpc": "2.0", "id": 7, "method": "tools/list"}
    expected_response = {"jsonrpc": "2.0", "id": 7, "result": {"tools": []}}
    assert server.send_request("/mcp", request)[1] == send_message(websocket, "mcp", **request) == expected_response
    invalid_bodies = [b"{", {}, request | {"method": "dance"}, request | {"method": "tools/call"}]
    codes = [server.send_request("/mcp", body)[1]["error"]["code"] for body in invalid_bodies]
    assert codes == [-32700, -32600, -32601, -32602]


def test_task_api_lists_counts_and_slices_tasks(server):
    def call_task_api(route, **body):
        return server.send_request(f"/quant_desk/{route}", {"split": "train"} | body)

    fields = ("task_id", "split", "domain", "difficulty", "prompt")
    entries = [{name: getattr(task, name) for name in fields} for task in TASKS]
    assert server.send_request("/list_environments")[1] == ["quant_desk"]
    assert call_task_api("tasks")[1] == {"tasks": entries, "env_name": "quant_desk"}
    assert call_task_api("num_tasks")[1] == {"num_tasks": 36}
    assert call_task_api("task", index=35)[1] == {"task": entries[35]}
    assert call_task_api("task_range", start=30, stop=10**30)[1] == {"tasks": entries[30:]}
    assert call_task_api("task", index=36)[0] == call_task_api("task", index=-1)[0] == 400
    assert call_task_api("tasks", split="nope")[0] == server.send_request("/other/splits")[0] == 404


def test_task_file_keeps_splits_and_conversations(custom_server):
    splits = [(split["name"], split["type"]) for split in custom_server.send_request("/quant_desk/splits")[1]]
    assert splits == [("train", "train"), ("test", "test"), ("dev", "validation")]
    prompt = custom_server.send_request("/reset", {"split": "dev", "seed": 3})[1]["observation"]["prompt"]
    assert prompt == "user: 2 + 2?\n\nassistant: 4\n\nuser: And doubled?"


def test_reset_without_split_selects_held_out_tasks_only_if_no_others_exist(custom_server):
    bodies = [{}, {"seed": 0}, {"seed": 1}, {"seed": 2}]
    assert {custom_server.send_request("/reset", body)[1]["metadata"]["task_id"] for body in bodies} == {"number"}
    assert TaskCatalog(CUSTOM_TASKS[1:]).select_task(TaskSelector(seed=1)).task_id == "chat"


def test_responses_contain_no_gold_or_grader(custom_server):
    responses = []
    for task in CUSTOM_TASKS:
        body = {"task_id": task.task_id, "split": task.split, "index": 0, "action": {"answer": "7000"}}
        for path, methods in custom_server.send_request("/openapi.json")[1]["paths"].items():
            path = path.format(env_name="quant_desk")
            status, response = custom_server.send_request(path, body if "post" in methods else None)
            assert status == 200
            responses += [
                response,
                custom_server.send_request(path, {"task_id": task.task_id, "split": task.split, "index": 9}),
            ]
        with custom_server.open_websocket() as websocket:
            responses += [
                send_message(websocket, "reset", task_id=task.task_id),
                send_message(websocket, "step", answer=1),
            ]
            for _ in range(5):
                responses += [send_message(websocket, "step", answer="7000"), send_message(websocket, "state")]
    text = json.dumps([responses, custom_server.send_request("/openapi.json")])
    assert [secret for secret in SECRETS if secret in text] == []


def test_server_rejects_tasks_without_gold(tmp_path):
    write_tasks([replace(CUSTOM_TASKS[1], gold=None, grader=None)], path := tmp_path / "tasks.jsonl")
    process = run_process(ROLLOUT, "serve-env", "--port", 0, "--env.tasks", path, status=2, timeout=60)
    assert process.stdout == "" and process.stderr.startswith("Error: Task 'animal' has no gold")
    with pytest.raises(InputError, match="no tasks"):
        create_app([])


def test_port_in_use_prints_one_line_error(server):
    process = run_process(ROLLOUT, "serve-env", "--port", server.host.split(":")[1], status=2, timeout=60)
    assert process.stderr.startswith(f"Error: Cannot listen on {server.host}") and process.stderr.count("\n") == 1


def test_server_listens_on_loopback_and_rejects_cross_origin_requests(server):
    assert server.url.startswith("http://127.0.0.1:")
    for headers in ({"Origin": "http://page.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert server.send_request("/reset", {}, headers)[0] == 403
        with pytest.raises(InvalidStatus, match="403"), server.open_websocket(additional_headers=headers):
            pass
    assert server.send_request("/reset", {}, {"Origin": server.url})[0] == 200


def test_server_rejects_dns_rebinding_host(server):
    assert server.send_request("/reset", {}, {"Host": "page.example", "Origin": "http://page.example"})[0] == 403
    assert server.send_request("/health", headers={"Host": "127.0.0.1.page.example"})[0] == 403
    assert server.send_request("/health", headers={"Host": "localhost:1234"})[0] == 200


@pytest.mark.parametrize("path", ["/reset", "/mcp"])
def test_oversized_body_is_rejected_with_or_without_content_length(server, path):
    assert server.send_request(path, b"", {"Content-Length": str(MAX_BYTES + 1)})[0] == 413
    assert server.send_request(path, iter([b"{}", b" " * (MAX_BYTES - 1)]))[0] == 413
    assert server.send_request(path, iter([b"{}", b" " * (MAX_BYTES - 2)]))[0] == 200


def test_oversized_message_closes_only_its_connection(server, websocket):
    with server.open_websocket() as other_websocket, pytest.raises(ConnectionClosedError):
        other_websocket.send(" " * (MAX_BYTES + 1))
        other_websocket.recv()
    assert send_message(websocket, "state")["step_count"] == 0
