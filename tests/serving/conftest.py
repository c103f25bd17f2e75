import json

import httpx
import pytest

from tests.serving import servers


@pytest.fixture(scope="module")
def url(roomy_engine, template):
    with servers.in_thread(roomy_engine, template) as url:
        yield url


@pytest.fixture
def send(url, engine):
    """Posts exactly these fields to a route."""
    with httpx.Client(base_url=f"{url}/v1", timeout=60, headers={"content-type": "application/json"}) as client:
        yield lambda route, **fields: client.post(route, content=json.dumps(fields))


@pytest.fixture
def post(send):
    """Posts a small chat request, with these fields changed."""
    return lambda **fields: send("chat/completions", **servers.BODY | fields)
