"""Token usage, cost and the cost limit of `OpenAIPolicy`."""

import pytest
from endpoint_episodes import CORRECT, INCORRECT, run_episode, run_failing_episode
from mock_endpoint import USAGE, make_completion

from envs.errors import CostLimitError, InputError


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"completion_tokens_details": {"reasoning_tokens": 4}}, [100, 6, 4, 110, 0.00025]),
        ({"completion_tokens_details": {"reasoning_tokens": 4}, "total_tokens": 114}, [100, 10, 4, 114, 0.00027]),
        ({"completion_tokens_details": None, "cost": 0.5}, [100, 10, 0, 110, 0.5]),
        ({"cost": {"total_cost": 0.5}}, [100, 10, 0, 110, 0.5]),
    ],
)
def test_usage_excludes_reasoning_from_completion_tokens_and_has_reported_or_priced_cost(usage, expected):
    row, _ = run_episode([make_completion(CORRECT, usage=USAGE | usage)], input_price=2, output_price=5)
    assert list(row["usage"].values()) == expected


@pytest.mark.parametrize(("is_byok", "cost"), [(True, 0.75), (False, 0.25)])
def test_cost_includes_upstream_charge_only_with_user_provider_key(is_byok, cost):
    usage = {"cost": 0.25, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 0.5}}
    assert run_episode([make_completion(CORRECT, usage=usage)])[0]["usage"]["cost"] == cost


def test_no_request_is_sent_after_cost_limit_is_reached():
    responses = [make_completion(INCORRECT, usage=USAGE | {"cost": 1})]
    _, server = run_failing_episode(CostLimitError, r"2 spent, and policy\.max_cost is 2", responses, max_cost=2)
    assert len(server.bodies) == 2


def test_cost_limit_without_reported_cost_or_prices_stops_run():
    with pytest.raises(InputError, match=r"reports no cost\. Set policy\.input_price"):
        run_episode([make_completion(INCORRECT)], max_cost=2)
