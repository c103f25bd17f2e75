"""The defaults are safe, and tenants can neither share nor probe each other's cache."""

import logging

import httpx
import openai
import pytest
from typer.testing import CliRunner

import akvjax as akv
from akvjax import cli
from akvjax.chat.encoder import Encoder
from akvjax.serving.access import require_guarded
from akvjax.serving.service import Service
from akvjax.serving.settings import Settings
from tests.serving import servers
from tests.serving.servers import BODY, computed, wait_until

ROUTES = ["POST /v1/chat/completions", "POST /v1/completions", "POST /v1/cache/plan", "POST /flush_cache"]
ROUTES += ["GET /v1/models", "GET /metrics", "GET /openapi.json", "GET /nothing"]


def statuses(url, headers):
    with httpx.Client(base_url=url, headers=headers) as client:
        body = BODY | {"prompt": "a", "logprobs": None}
        return [client.request(*route.split(), json=body).status_code for route in ROUTES]


@pytest.fixture(scope="module")
def keyed(roomy_engine, template):
    with servers.in_thread(roomy_engine, template, api_key=["ann", "anna"]) as url:
        yield url


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "0", "192.0.2.7"])
def test_no_address_beyond_loopback_is_opened_without_a_key(folder, monkeypatch, host):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It tried to listen."))
    result = CliRunner().invoke(cli.app, ["serve", str(folder), "--host", host])
    assert result.exit_code == 1 and "--api-key" in result.stderr and "--allow-unauthenticated" in result.stderr


def test_a_key_or_the_opt_out_allows_one():
    assert Settings().host == "127.0.0.1"
    for settings, address in (
        (Settings(api_key="k"), "0.0.0.0"),
        (Settings(allow_unauthenticated=True), "::"),
        (Settings(), "127.0.0.2"),
        (Settings(), "::1"),
    ):
        assert require_guarded(settings, address) is None


@pytest.mark.parametrize("key", ["", ["good", ""], "two words", "clé", 5, [None]])
def test_a_key_that_would_guard_nothing_or_cannot_be_sent_is_refused(key):
    with pytest.raises(akv.InputError, match="key"):
        Settings(api_key=key)


def test_keys_come_from_flags_or_the_environment(folder, monkeypatch):
    given = []
    monkeypatch.setattr("akvjax.serving.server.serve", lambda **options: given.append(list(options["api_key"])))
    CliRunner().invoke(cli.app, ["serve", str(folder), "--api-key", "a", "--api-key", "b"])
    CliRunner().invoke(cli.app, ["serve", str(folder)], env={"AKVJAX_API_KEY": "a b"})
    monkeypatch.setenv("AKVJAX_API_KEY", "a b")
    assert Settings().keys == ["a", "b"]
    assert given == [["a", "b"]] * 2 and "secret" not in repr(Settings(api_key="secret"))


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer an", "Bearer ann anna", "Basic ann", "ann", b"Bearer \xff"])
def test_every_route_but_health_needs_a_key(keyed, header):
    assert set(statuses(keyed, {"authorization": header} if header else {})) == {401}
    assert httpx.get(f"{keyed}/health").status_code == 200


def test_a_key_opens_them_under_any_name(keyed, engine):
    assert statuses(keyed, {"authorization": "bearer anna", "host": "gpu.example"}) == [200] * 7 + [404]
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        openai.OpenAI(base_url=f"{keyed}/v1", api_key="bob").models.list()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://localhost:8888"},
        {"sec-fetch-site": "cross-site"},
        {"host": "page.example:30000"},
        {"host": "127.0.0.1.page.example"},
        {"host": "localhost.page.example"},
    ],
    ids=str,
)
def test_a_web_page_cannot_use_a_server_with_no_key(url, headers):
    assert set(statuses(url, headers)) == {403}


def test_nor_is_a_page_granted_cors_or_a_flush_by_get(url, keyed):
    for base in url, keyed:
        asking = {"origin": "https://page.example", "access-control-request-method": "POST"}
        assert "access-control-allow-origin" not in httpx.options(f"{base}/v1/models", headers=asking).headers
    assert httpx.get(f"{url}/flush_cache").status_code == 405


def test_programs_and_a_typed_address_are_served(url, engine, template):
    for headers in {"host": "LOCALHOST:1"}, {"host": "[::1]:30000"}, {"sec-fetch-site": "none"}:
        assert httpx.get(f"{url}/v1/models", headers=headers).status_code == 200
    with servers.in_thread(engine, template, allow_unauthenticated=True) as open_url:
        assert statuses(open_url, {"host": "gpu.example"})[0] == 200
        assert set(statuses(open_url, {"host": "page.example", "origin": "http://page.example"})) == {403}


def test_keys_and_salts_share_no_entries_and_no_tokenising(keyed, engine, monkeypatch):
    def reuse(key, salt, route="chat/completions"):
        body, before = BODY | {"prompt": [5] * 40, "logprobs": None, "cache_salt": salt}, len(tokenised)
        usage = httpx.post(f"{keyed}/v1/{route}", json=body, headers={"authorization": f"Bearer {key}"}).json()["usage"]
        assert computed(usage) in (1, usage["prompt_tokens"])
        return computed(usage) == 1, len(tokenised) == before

    tokenised, tokenise = [], Encoder._tokenise
    monkeypatch.setattr(Encoder, "_tokenise", lambda self, pieces: tokenised.extend(pieces) or tokenise(self, pieces))
    tenants = [(key, salt) for key in ("ann", "anna") for salt in ("a", "b", "2:a")]
    assert {reuse(*tenant) for tenant in tenants} == {(False, False)}
    assert {reuse(*tenant) for tenant in tenants} == {(True, True)}
    assert [reuse(key, None, "completions")[0] for key in ("ann", "anna", "ann")] == [False, False, True]
    httpx.post(f"{keyed}/flush_cache", headers={"authorization": "Bearer ann"})
    assert [reuse(*tenant)[0] for tenant in tenants] == [False] * 3 + [True] * 3


def test_no_template_is_taken_from_a_request(post):
    mine = "{{ 7 * 7 }}"
    assert post(chat_template=mine).json()["error"]["param"] == "chat_template"
    assert "chat_template" in post(chat_template_kwargs={"chat_template": mine}).json()["error"]["message"]
    assert post(messages=[{"role": "user", "content": "{% for %}"}]).status_code == 200  # it is text, and never run


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(engine, template, caplog, capfd, monkeypatch):
    def lines():
        return [record.message for record in caplog.records if record.name == "akvjax.requests"]

    secret = "hunter2"
    caplog.set_level(logging.DEBUG, "akvjax")
    body = BODY | {"messages": [{"role": "user", "content": secret}], "cache_salt": secret, "model": secret}
    with (
        servers.in_thread(engine, template, api_key=secret) as url,
        httpx.Client(base_url=url, headers={"authorization": f"Bearer {secret}"}) as client,
    ):
        answer = client.post(f"/v1/chat/completions?{secret}", json=body).json()
        client.post("/v1/chat/completions", json=body | {"stream": True})
        client.post("/v1/chat/completions", json=body | {"temperature": secret})
        client.get(f"/{secret}")
        monkeypatch.setattr(Service, "start", lambda _, body, *__: {}[body.model])
        assert secret in client.post("/v1/chat/completions", json=body).json()["error"]["message"]
        wait_until(lambda: len(lines()) == 5)
    assert sorted(line.split()[1] for line in lines()) == [f"status={status}" for status in (200, 200, 400, 404, 500)]
    assert any(f"key=1 id={answer['id']}" in line and "completion_tokens=12" in line for line in lines())
    assert "KeyError" in caplog.text and secret not in caplog.text + "".join(capfd.readouterr())
