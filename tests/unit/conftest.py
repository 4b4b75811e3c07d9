import pytest
import ray


@pytest.fixture(autouse=True)
def forbid_ray(monkeypatch):
    """Fail a unit test that would start Ray. Such a test belongs in tests/integration."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("A unit test called ray.init"))
