"""`akvjax bench`, against a real server, another project's kind of server, and an engine."""

import json

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from typer.testing import CliRunner

import akvjax as akv
from akvjax import cli
from akvjax.bench import Workload, driver, measure, sweep
from akvjax.serving.listener import listening
from akvjax.serving.settings import Settings
from tests.serving import servers

SHAPE = {"system": 4, "task": 2, "message": 2, "result": 3, "reply": 3, "summary": 2}
OPTIONS = [f"--{name}-tokens={size}" for name, size in SHAPE.items()] + ["--turns=4", "--keep=1", "--summary-at=30"]


def bench(*arguments):
    return CliRunner().invoke(cli.app, ["bench", *map(str, arguments)])


@pytest.fixture
def url(engine, template):
    with servers.in_thread(engine, template) as url:
        yield f"{url}/v1"


@pytest.fixture
def foreign():
    """Has no cache operations, and says nothing of what it has cached."""
    app, bodies = FastAPI(), []
    app.get("/v1/models")(lambda: {"data": [{"id": "theirs"}]})

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        bodies.append(body := await request.json())
        usage = {"prompt_tokens": 5, "completion_tokens": body["max_tokens"]}
        chunks = {"choices": [{"delta": {"content": "a"}}]}, {"choices": [], "usage": usage}
        return StreamingResponse([*(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"])

    with listening(app, Settings(port=0)) as url:
        yield f"{url}/v1", bodies


def test_a_sweep_gives_a_table_json_and_a_plot(url, tmp_path):
    figures, plot = tmp_path / "runs.json", tmp_path / "runs.svg"
    result = bench(url, *OPTIONS, "-c", "1,2", "--json", figures, "--plot", plot)
    assert result.exit_code == 0, result.output
    runs = {(run["mode"], run["concurrency"]): run for run in json.loads(figures.read_text())["runs"]}
    assert len(runs) == 8 and "Against trim" in result.stdout and "<svg" in plot.read_text()
    for (_, concurrency), run in runs.items():
        assert run["output_tokens"] == 3 * run["turns"] == 15 * concurrency
        assert 0 < run["p50_first_token"] <= run["p50_latency"] <= run["p95_latency"] <= run["seconds"]
        assert f"{run['computed_tokens']:,}" in result.stdout
    assert runs["drop", 2]["computed_tokens"] < runs["trim", 2]["computed_tokens"]
    assert bench(url, *OPTIONS, "-c1", "-mfull", "--json", figures).exit_code == 0  # its own file may be replaced


def test_an_engine_computes_what_a_server_does(engine, template, monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _: 0)
    workload, options = Workload(**SHAPE, turns=4, keep=1), {"modes": "drop", "concurrency": 1}
    with servers.in_thread(engine, template) as url:
        (served,) = measure(f"{url}/v1", workload, **options).runs
    (local,) = measure(engine, workload, template=template, **options).runs
    assert local.computed_tokens == served.computed_tokens > 0


def test_a_server_that_ignores_operations_is_not_credited_with_them(foreign):
    url, bodies = foreign
    result = bench(
        url, *OPTIONS, "-c1", "-m", "drop,trim", "--options", '{"ignore_eos": null, "seed": 1}', "--json", "-"
    )
    assert result.exit_code == 1 and "ignores cache operations" in result.stderr
    assert [(run["mode"], run["computed_tokens"]) for run in json.loads(result.stdout)["runs"]] == [("trim", None)]
    assert all((body["model"], body["seed"], "ignore_eos" in body) == ("theirs", 1, False) for body in bodies)


def test_recorded_trajectories_are_each_played_once(foreign, tmp_path):
    def talk(replies):
        return [{"role": role, "content": "word " * 8} for _ in range(replies) for role in ("user", "assistant")]

    (path := tmp_path / "talks.jsonl").write_text("".join(json.dumps({"messages": talk(n)}) + "\n" for n in (1, 2, 4)))
    result = bench(foreign[0], "--trajectories", path, "-c2", "-mfull", "--json", "-")
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["turns"], run["output_tokens"]) == (7, 70)
    kept = path.read_text()
    assert "did not write it" in bench(foreign[0], "--json", path).stderr and path.read_text() == kept


def test_the_first_run_on_a_server_computes_no_more_than_later_ones(url, monkeypatch):
    salts = iter(range(0, 9 * 10**7, 10**7))  # each starts with another digit, so tasks share no token
    monkeypatch.setattr("secrets.randbelow", lambda _: next(salts))
    first, second = (measure(url, Workload(**SHAPE, turns=2), modes="full", concurrency=1).runs[0] for _ in range(2))
    assert first.computed_tokens == second.computed_tokens


def test_an_interrupt_keeps_the_runs_that_have_ended(foreign, monkeypatch):
    def play(ask, workload, mode, *load):
        if mode == "trim":
            raise KeyboardInterrupt
        return driver.play(ask, workload, mode, *load)

    monkeypatch.setattr(sweep, "play", play)
    result = bench(foreign[0], *OPTIONS, "--stretches=2", "--json", "-")
    figures = json.loads(result.stdout)
    assert [(run["mode"], run["concurrency"]) for run in figures["runs"]] == [("full", 2)]
    assert result.exit_code == 1 and "interrupted" in figures["problems"][0]


def test_drop_is_not_measured_without_its_operations(url):
    result = bench(url, *OPTIONS, "-c1", "-mdrop", "--options", '{"cache": null}', "--json", "-")
    assert result.exit_code == 1 and "replace the field cache" in json.loads(result.stdout)["problems"][0]


@pytest.mark.parametrize(
    ("target", "advice"), [("http://127.0.0.1:abc/v1", "not valid"), ("127.0.0.1:1/v1", "http://")]
)
def test_a_slip_in_the_url_is_named(target, advice):
    assert advice in bench(target).stderr


def test_a_conversation_past_the_models_positions_is_a_problem_not_a_figure(engine, template):
    results = measure(engine, Workload(turns=2, result=900), template=template, modes="full", concurrency=2)
    assert not results.runs and "full at concurrency 2" in results.problems[0]
    with pytest.raises(akv.InputError, match="template"):
        measure(engine)
