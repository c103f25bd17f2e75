import json
import threading

import httpx
import pytest

from tests.serving import servers


@pytest.fixture(scope="module")
def url(roomy_engine, template):
    with servers.in_thread(roomy_engine, template) as url:
        yield url


@pytest.fixture
def steps(engine, monkeypatch):
    """A semaphore that each step of the engine waits for, until the test calls `steps.free()` or ends."""

    def waiting(step):
        assert freed.is_set() or allowed.acquire(timeout=60)
        return forward(step)

    allowed, freed, forward = threading.Semaphore(0), threading.Event(), engine._runner.forward
    allowed.free = lambda: freed.set() or allowed.release()
    monkeypatch.setattr(engine._runner, "forward", waiting)
    yield allowed
    allowed.free()


@pytest.fixture
def send(url, engine):
    """Posts exactly these fields to a route."""
    with httpx.Client(base_url=f"{url}/v1", timeout=60, headers={"content-type": "application/json"}) as client:
        yield lambda route, **fields: client.post(route, content=json.dumps(fields))


@pytest.fixture
def post(send):
    """Posts a small chat request, with these fields changed."""
    return lambda **fields: send("chat/completions", **servers.BODY | fields)
