import pytest

from envs.openenv.formatting import format_observation


@pytest.mark.parametrize(
    ("observation", "expected_text"),
    [
        ({"text": "a", "hint": None, "episode_id": "x", "metadata": {"gold": 1}}, "a"),
        ({"board": [0, "é"], "over": False, "n": 0}, 'board: [0, "é"]\nover: false\nn: 0'),
        ({"metadata": {"message": "Ready"}}, "Ready"),
    ],
)
def test_format_observation_shows_single_text_field_or_named_fields(observation, expected_text):
    assert format_observation(observation) == expected_text
