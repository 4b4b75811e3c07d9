import pytest

from envs.external_tools.outages import reports_outage


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Error: connect ECONNREFUSED 127.0.0.1:5432", True),
        ("Brave API error: 429 Too Many Requests", True),
        ("Failed to fetch the index - status code 503", True),
        ("Server error '502 Bad Gateway' for url", True),
        ("OSError: [Errno 28] No space\n    left on device", True),
        ("The database is down", True),
        ("Failed to fetch the page - status code 404", False),
        ("There is no order 503", False),
        ("ENOENT: no such file or directory", False),
        ("Your program timed out", False),
        ("No issue is titled 'Connection refused'", False),
    ],
)
def test_outage_is_recognized_unless_it_echoes_the_arguments(text, expected):
    assert reports_outage(text, "{'title': 'connection refused'}") == expected
