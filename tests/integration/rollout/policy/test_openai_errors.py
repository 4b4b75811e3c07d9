"""Which errors `OpenAIPolicy` retries, which fail an episode, and which stop the run."""

import socket

import pytest
from aiohttp import web
from endpoint_episodes import API_KEY, CORRECT, INCORRECT, run_episode, run_failing_episode
from mock_endpoint import make_completion, make_error_response

from envs.errors import EpisodeError, InputError


def test_transient_errors_are_retried_with_same_body():
    error_responses = [
        make_error_response(500),
        make_error_response(503),
        None,
        web.Response(text="<html>"),
        {"choices": []},
        make_completion("", "error"),
    ]
    row, server = run_episode([*error_responses, {"error": {"message": "busy", "code": 429}}, make_completion(CORRECT)])
    assert (row["metadata"]["step_rewards"], len(server.bodies)) == ([1], 8)
    assert server.bodies[0] == server.bodies[-1]


def test_retry_waits_for_retry_after_delay():
    row, server = run_episode(
        [*[lambda _: make_error_response(429, headers={"Retry-After": "0.2"})] * 2, make_completion(CORRECT)]
    )
    assert row["metadata"]["turns"] == 1
    first_time, second_time, third_time = server.request_times
    assert min(second_time - first_time, third_time - second_time) >= 0.2


@pytest.mark.parametrize(
    "error_response",
    [
        lambda _: make_error_response(
            402, headers={"Retry-After": "0.1"}, metadata={"limit_source": "openrouter_in_flight_budget"}
        ),
        lambda _: make_error_response(429, headers={"retry-after-ms": "100", "Retry-After": "0"}),
        lambda _: make_error_response(400, headers={"retry-after-ms": "100", "x-should-retry": "true"}),
    ],
    ids=["in-flight budget", "retry-after-ms", "x-should-retry"],
)
def test_transient_error_is_retried_after_the_requested_delay(error_response):
    row, server = run_episode([error_response, make_completion(CORRECT)])
    assert (row["metadata"]["reward"], server.bodies[1]) == (1, server.bodies[0])
    assert server.request_times[1] - server.request_times[0] >= 0.1


def test_server_error_is_not_retried_when_the_header_forbids_it():
    responses = [make_completion(INCORRECT), lambda _: make_error_response(500, headers={"x-should-retry": "false"})]
    _, server = run_failing_episode(EpisodeError, "HTTP 500", responses)
    assert len(server.bodies) == 2


def test_persistent_server_error_raises_retryable_episode_error():
    error, _ = run_failing_episode(
        EpisodeError, "failed 10 times: HTTP 500: down", [lambda _: make_error_response(500, "down")]
    )
    assert error.retryable


def test_rejected_request_raises_non_retryable_episode_error():
    error, _ = run_failing_episode(
        EpisodeError, "HTTP 400: flagged", [make_error_response(400, "flagged"), make_completion("OK")]
    )
    assert not error.retryable


@pytest.mark.parametrize(
    ("error_response", "message", "request_count"),
    [
        (lambda _: make_error_response(401, f"bad key {API_KEY}"), r"bad key \[key\]\n.*OPENAI_API_KEY", 1),
        (lambda _: make_error_response(404, "no model m"), "no model m\nCheck policy.model", 1),
        (lambda _: make_error_response(429, "pay", code="insufficient_quota"), "out of credit", 1),
        (
            lambda _: make_error_response(400, "m is not a model"),
            "rejects every request: HTTP 400: m is not a model",
            2,
        ),
        (lambda _: web.Response(status=307, headers={"Location": "/v2"}), "HTTP 307", 1),
    ],
)
def test_invalid_key_or_model_stops_run_immediately(error_response, message, request_count):
    _, server = run_failing_episode(InputError, message, [error_response], group_size=20, max_requests=1)
    assert len(server.bodies) == request_count


def test_unreachable_base_url_stops_run():
    with socket.socket() as bound, pytest.raises(InputError, match=r"Cannot connect to policy\.base_url"):
        bound.bind(("127.0.0.1", 0))
        run_episode([None], base_url=f"http://127.0.0.1:{bound.getsockname()[1]}/v1")


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (429, {"type": "insufficient_quota", "code": None}),
        (429, {"code": "credit_balance_exhausted"}),
        (429, {"code": "project_spend_limit_exceeded"}),
        (429, {"code": "organization_usage_limit_exceeded"}),
        (400, {"code": "billing_hard_limit_reached"}),
        (402, {"metadata": {"limit_source": "openrouter_credits"}}),
    ],
)
def test_billing_error_stops_run_immediately(status, fields):
    _, server = run_failing_episode(InputError, "out of credit", [lambda _: make_error_response(status, **fields)])
    assert len(server.bodies) == 1


def make_choice_error(message, code):
    choice = {"message": {"content": CORRECT}, "finish_reason": "error", "error": {"message": message, "code": code}}
    return {"choices": [choice], "usage": {"cost": 1}}


@pytest.mark.parametrize("code", [400, "400", 502, "context_length_exceeded", None])
def test_context_overflow_inside_a_choice_ends_the_episode(code):
    row, server = run_episode([make_completion(INCORRECT), make_choice_error("Input exceeds the context window", code)])
    assert (row["metadata"]["stop_reason"], len(server.bodies)) == ("max_context", 2)


def test_other_error_inside_a_choice_is_billed_and_retried():
    row, server = run_episode([make_choice_error("Provider disconnected", 502), make_completion(CORRECT)])
    assert (row["metadata"]["step_rewards"], len(server.bodies), server.client_status.spent) == ([1], 2, 1)
