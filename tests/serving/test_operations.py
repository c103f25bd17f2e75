"""Metrics, the flush, and a server inside another program."""

import asyncio
import gc
import signal
import threading
import weakref

import httpx
import pytest
from typer.testing import CliRunner

import akvjax as akv
from akvjax import cli
from akvjax.serving.server import Server
from akvjax.serving.settings import Settings
from tests.serving import servers
from tests.serving.servers import BODY, computed, metrics, wait_until
from tests.tiny import fresh

SMALL = {"load_format": "dummy", "max_total_tokens": 160, "max_running_requests": 1, "chunked_prefill_size": 8}


def test_metrics_agree_with_the_responses(folder):
    """In a pool of ten pages, with a server that is started as a notebook would: inside a running event loop."""

    async def cell():
        return akv.serve(folder, block=False, port=0, **SMALL)

    def complete(prompt, cache=None):
        body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True, "cache": cache}
        usages.append(httpx.post(f"{server.url}/v1/completions", json=body).json()["usage"])
        wait_until(lambda: metrics(server.url).get("akvjax_requests_total /v1/completions 200") == len(usages))
        return metrics(server.url)

    handler, threads, usages = signal.getsignal(signal.SIGTERM), set(threading.enumerate()), []
    first, cache = fresh(0, 127), [{"after": 100, "drop": [[16, 64]], "reposition": True}]
    server = asyncio.run(cell())
    with server:
        seen = complete(first[:95])
        assert [seen[f"akvjax_pool_slots {state}"] for state in ("pinned", "idle", "free")] == [0, 96, 64]
        for _ in range(2):
            seen = complete(first, cache)
        assert seen["akvjax_restores_total"] == 0
        seen = complete(fresh(1, 159))  # takes the whole pool
        evicted = [seen[f"akvjax_evicted_pages_total {kind}"] for kind in ("dropped", "earlier_turn", "idle")]
        assert evicted[1] >= 3 and evicted[2] >= 5 and sum(evicted) == 10
        seen = complete(first, cache)
        assert seen["akvjax_restores_total"] == 1
        for kind in "cached", "repos", "drop_skipped":
            total = sum(usage["prompt_tokens_details"][f"{kind}_tokens"] for usage in usages)
            assert seen[f"akvjax_tokens_total {kind}"] == total > 0
        assert seen["akvjax_tokens_total computed"] == sum(map(computed, usages))
        assert seen["akvjax_tokens_total generated"] == 10
        names = "time_to_first_token", "time_per_output_token", "request"
        assert [seen[f"akvjax_{name}_seconds_count"] for name in names] == [5] * 3
        assert 0 < seen["akvjax_time_to_first_token_seconds_sum"] < seen["akvjax_request_seconds_sum"]
        engine = weakref.ref(server.engine)
    server.close()
    gc.collect()
    assert engine() is None and "closed" in repr(server) and signal.getsignal(signal.SIGTERM) is handler
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("akvjax ")]
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{server.url}/health")


def test_the_queue_shows_while_the_engine_is_busy(url, engine, steps):
    with servers.connect(url, servers.raw_request(BODY | {"n": 11})):
        wait_until(lambda: engine.stats.running + engine.stats.waiting == 11)
        steps.release(2)
        wait_until(lambda: metrics(url)["akvjax_running_requests"] == 8)
        assert metrics(url)["akvjax_waiting_requests"] == 3 and metrics(url)["akvjax_pool_slots pinned"]
    steps.free()
    wait_until(lambda: not engine.stats.running + engine.stats.waiting)


def test_a_flush_empties_the_cache(url, post):
    assert computed([post(), post()][1].json()["usage"]) == 1
    assert httpx.post(f"{url}/flush_cache").json() == {"status": "ok"}
    assert not any(post().json()["usage"]["prompt_tokens_details"].values())


def test_a_server_answers_503_while_it_loads_and_frees_its_port_if_that_fails():
    def load():
        assert httpx.get(f"{url}/health").status_code == 503
        assert "loading" in httpx.post(f"{url}/v1/chat/completions", json=BODY).json()["error"]["message"]
        raise akv.InputError("no such model")

    port = servers.free_port()
    url = f"http://127.0.0.1:{port}"
    for _ in range(2):
        with pytest.raises(akv.InputError, match="no such model"):
            Server(load, Settings(port=port))


@pytest.mark.parametrize(
    "flag", ["--port=70000", "--max-queued-requests=-1", "--drain-timeout=-1", "--max-body-bytes=0", "--log-level=loud"]
)
def test_a_bad_setting_is_named_before_the_model_is_loaded(flag):
    result = CliRunner().invoke(cli.app, ["serve", "/no/model", flag])
    assert result.exit_code == 1 and flag.partition("=")[2] in result.stderr and "/no/model" not in result.stderr


def test_the_commands_defaults_are_the_librarys(monkeypatch):
    given = {}
    monkeypatch.setattr("akvjax.serving.server.serve", given.update)
    CliRunner().invoke(cli.app, ["serve", "model"])
    assert {name: given[name] or None for name in vars(Settings())} == {
        k: v or None for k, v in vars(Settings()).items()
    }


def test_the_version():
    assert CliRunner().invoke(cli.app, ["--version"]).stdout == f"akvjax {akv.__version__}\n"
