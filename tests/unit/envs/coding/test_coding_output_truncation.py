from hypothesis import given
from hypothesis import strategies as st

from envs.tools import truncate_middle


@given(st.text(st.characters(), max_size=200) | st.text("é€😀\ud800", min_size=30, max_size=99), st.integers(64, 200))
def test_truncate_middle_returns_bounded_utf8_that_keeps_both_ends(text, max_bytes):
    sanitized, truncated = text.encode(errors="replace").decode(), truncate_middle(text, max_bytes)
    assert len(truncated.encode()) <= max_bytes
    if len(sanitized.encode()) <= max_bytes:
        assert truncated == sanitized
    else:
        assert (truncated[0], truncated[-1]) == (sanitized[0], sanitized[-1])
        assert "left out" in truncated
