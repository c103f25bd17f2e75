"""`evaluate` and `akvjax eval`."""

import asyncio
import json
import re
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
import typer
from fastapi import FastAPI
from fastapi.responses import HTMLResponse, JSONResponse
from typer.testing import CliRunner

import akvjax as akv
from akvjax.agent import CachePolicy, Prices
from akvjax.cli.evaluate import evaluate as command
from akvjax.serving.listener import listening
from akvjax.serving.settings import Settings
from akvjax.study.evaluation.lookup import LOGS, lookup_tasks
from akvjax.study.evaluation.runner import EndpointError, evaluate
from akvjax.study.evaluation.tasks import Task
from tests import scripts, tiny
from tests.serving import servers

TASKS = [Task(str(number), f"Say {number}", str(number)) for number in range(4)]


def fox() -> str:
    return "the quick brown fox"


def reply(content=None, finish="stop", **calls):
    listed = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls.items()
    ]
    message = {"role": "assistant", "content": content, "tool_calls": listed or None}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}


def refusal(status, message="No."):
    return JSONResponse({"error": {"message": message}}, status)


def number(body):
    return int(body["messages"][1]["content"].split()[-1])


def even(body):
    """Gets every second task right."""
    return reply(f"Answer: {number(body) // 2 * 2}")


@pytest.fixture(scope="module")
def other_server():
    """An endpoint that is not akvjax's. `respond` decides what it says."""
    app, state = FastAPI(), SimpleNamespace()

    @app.get("/v1/models")
    def models():
        return {"data": [{"id": name} for name in state.models]}

    @app.post("/v1/chat/completions")
    def chat(body: dict):
        state.requests.append(body)
        return state.respond(body)

    with listening(app, Settings(port=0)) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as c:
        state.url, state.client = f"{url}/v1", c
        yield state


@pytest.fixture
def server(other_server):
    other_server.models, other_server.requests, other_server.respond = ["one"], [], even
    return other_server


@pytest.fixture
def results(tmp_path):
    return tmp_path / "new" / "runs.jsonl"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_runs_overlap_and_come_back_in_order_within_an_event_loop(server):
    together = threading.Barrier(4, timeout=10)
    server.respond = lambda body: (together.wait(), even(body))[1]

    async def notebook():
        return evaluate(server.client, TASKS, ["full", "trim:1"], concurrency=4, prices=Prices(1, 0, 10))

    evaluation = asyncio.run(notebook())
    expected = [(str(n), n % 2 == 0, pytest.approx(200e-6), 1) for n in range(4)]
    for runs in evaluation.runs.values():
        assert [(run.task, run.passed, run.cost, run.turns) for run in runs] == expected
    assert re.search(r"trim:1 +2/4 +50% \(15% to 85%\) +\$0.000200 +1.0 +none", repr(evaluation))


def test_names_stay_text_and_one_task_gives_valid_json(server):
    evaluation = evaluate(server.client, TASKS[:1], {"<b>[red]": "full"})
    assert "<b>[red]" in repr(evaluation)
    assert "&lt;b&gt;[red]" in evaluation._repr_html_()
    assert '"low": null' in json.dumps(evaluation.to_json(), allow_nan=False)


def test_a_rerun_does_only_what_is_missing(server, results):
    first = evaluate(server.client, TASKS[:3], ["full"], results=results, concurrency=1)
    results.write_bytes(results.read_bytes()[:-30] + "长".encode()[:2])
    server.requests.clear()
    second = evaluate(server.client, TASKS, {"renamed": "full"}, results=results, concurrency=1)
    assert list(map(number, server.requests)) == [2, 3]
    assert second.runs["renamed"][:2] == [replace(run, policy="renamed") for run in first.runs["full"][:2]]
    assert [(line["task"], len(line["messages"]), line["tools"]) for line in lines(results)] == [
        (task.id, 3, []) for task in TASKS
    ]


def test_a_recorded_run_is_graded_and_priced_afresh(server, results):
    evaluate(server.client, TASKS, ["full"], results=results)
    again = evaluate(server.client, TASKS, ["full"], results=results, grade=lambda *_: True, prices=Prices(0, 0, 0))
    assert len(server.requests) == 4
    assert {(run.passed, run.cost) for run in again.runs["full"]} == {(True, 0)}


def test_any_change_makes_a_new_run(server, results):
    task, coded = TASKS[0], CachePolicy(selector=lambda context: [])
    changes = [
        {},
        *({"tasks": [replace(task, **new)]} for new in ({"question": "0"}, {"version": "2"}, {"tools": [fox]})),
        *({"policies": {"p": policy}} for policy in ("trim:1", "trim:2", "rolling_drop:1", "rolling_drop:2")),
        *[{"policies": {"p": coded}}] * 2,
        *({"model": "two"}, {"temperature": 0.5}, {"max_tokens": 9}, {"max_turns": 3}),
    ]
    for change in changes:
        evaluate(server.client, **{"tasks": [task], "policies": {"p": "full"}, "results": results} | change)
    server.models = ["another behind the same name"]
    evaluate(server.client, [task], ["full"], results=results, model="one")
    assert len(server.requests) == len({line["key"] for line in lines(results)}) == len(changes) + 1


def test_limits_are_failures_with_their_reasons(server):
    too_long = refusal(400, "This model's maximum context length is 8 tokens.")
    server.respond = lambda body: [reply("0", "length"), reply(fox={}), too_long, reply("3")][number(body)]
    evaluation = evaluate(server.client, [replace(task, tools=[fox]) for task in TASKS], ["full"], max_turns=3)
    found = [(run.passed, run.limit, run.turns) for run in evaluation.runs["full"]]
    assert found == [(False, "max_tokens", 1), (False, "turn limit", 3), (False, "context limit", 0), (True, None, 1)]
    assert evaluation.to_json()["policies"]["full"]["limits"] == {"max_tokens": 1, "turn limit": 1, "context limit": 1}


@pytest.mark.parametrize("failure", [*map(refusal, [200, 400, 429, 503]), HTMLResponse("<p>Busy</p>")])
def test_an_endpoints_failure_is_not_a_failed_task(server, results, failure):
    server.respond = lambda body: failure if number(body) == 1 else even(body)
    with pytest.raises(EndpointError, match="1 of 4 runs are missing") as caught:
        evaluate(server.client, TASKS, ["full"], results=results)
    assert [run.task for run in caught.value.evaluation.runs["full"]] == ["0", "2", "3"]
    server.respond, server.requests = even, []
    assert len(evaluate(server.client, TASKS, ["full"], results=results).runs["full"]) == 4
    assert list(map(number, server.requests)) == [1]


def test_an_endpoint_that_keeps_failing_is_left(server):
    server.respond = lambda _: refusal(500)
    with pytest.raises(EndpointError, match="200 of 200"):
        evaluate(server.client, [replace(TASKS[0], id=str(n)) for n in range(200)], ["full"], concurrency=1)
    assert len(server.requests) < 20


def test_each_run_on_a_server_pays_for_its_own_prompt(engine, template):
    with servers.in_thread(engine, template) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        both = [evaluate(client, TASKS[:1], ["full", "trim:1"], concurrency=1, max_tokens=1) for _ in range(2)]
    usages = [runs[0].usage[0] for evaluation in both for runs in evaluation.runs.values()]
    assert all(servers.computed(usage) > 0.8 * usage["prompt_tokens"] for usage in usages)


def test_on_a_service_policies_get_the_same_prompts_and_share_nothing(engine, template):
    task = Task("1", "rain", "dogs", [fox], system="")
    with scripts.saying(engine, template, [scripts.call("fox"), scripts.call("fox"), "dogs"] * 3):
        evaluation = evaluate(akv.Service(engine, template), [task], ["full", "trim:5", "rolling_drop:1"])
    [full], [same], [dropped] = evaluation.runs.values()
    assert full.passed and dropped.passed
    assert full.usage == same.usage and full.messages[0] == dropped.messages[0]
    assert dropped.operations == [{"after": 5, "drop": [3], "reposition": False}]
    assert full.tools[0]["function"]["name"] == "fox"


def test_a_service_reports_its_context_limit(engine, template):
    evaluation = evaluate(akv.Service(engine, template), [Task("1", "z" * 2000, "a")], ["full"])
    assert evaluation.runs["full"][0].limit == "context limit"


def test_bad_arguments_are_refused_before_any_request(server, engine, template, tmp_path):
    (theirs := tmp_path / "theirs.jsonl").write_text(text := '{"question": "a"}\n{"quest')
    server.models = ["one", "two"]
    for change, problem in [
        ({"tasks": []}, "no task"),
        ({"tasks": "lookup"}, "list of tasks"),
        ({"tasks": TASKS * 2}, "2 tasks have the id"),
        ({"model": None}, "model's name"),
        ({"concurrency": 0}, "concurrency is 0"),
        ({"max_turns": 0}, "max_turns is 0"),
        ({"prices": "free"}, "no prices"),
        ({"system": "Hi"}, "decide system"),
        ({"results": theirs}, "line 1: this is not a run"),
        ({"results": theirs / "runs.jsonl"}, "Cannot write"),
        ({"results": tmp_path}, "ends in .jsonl"),
        ({"client": openai.AsyncOpenAI(base_url=server.url, api_key="k")}, "asynchronous"),
        ({"client": akv.Service(engine, template), "model": None, "results": theirs}, "named 'default'"),
    ]:
        with pytest.raises(akv.InputError, match=problem):
            evaluate(**{"client": server.client, "tasks": TASKS, "policies": ["full"], "model": "one"} | change)
    assert (server.requests, theirs.read_text()) == ([], text)


def invoke(url, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, ["--base-url", url, *map(str, arguments)], env={"OPENAI_API_KEY": "sk-secret"})


def follower(body):
    """Solves a lookup task from the text that it is sent."""
    texts = [message.get("content", "") for message in body["messages"]]
    if body["tool_choice"] == "required":
        return reply(read_log={"city": re.search(r"read the log of (\w+)", texts[-1])[1]})
    ship = re.search(r"the ship (\w+)", texts[1])[1]
    return reply(answer={"captain": "".join(re.findall(rf"captain of the {ship} is (\w+)", " ".join(texts)))})


def test_the_command_on_the_lookup_task(server, results):
    server.respond = follower
    ran = invoke(server.url, "-p", "full", "-p", "trim:3", "--count", 6, "--results", results, "--json")
    full, trimmed = json.loads(ran.stdout)["policies"].values()
    assert (full["passed"], full["turns"]["value"]) == (6, LOGS + 1)
    assert 0 < trimmed["passed"] < 6
    assert "sk-secret" not in results.read_text() + ran.output


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nSay 0,0\nSay 1,1\nSay 2,2\n")
    (tmp_path / "notes.txt").write_text("长江全长6300公里。", "utf-8")
    return tmp_path / "q.csv", "--corpus", tmp_path / "notes.txt"


def test_the_command_on_questions(server, results, questions):
    def respond(body):
        steps = [reply(search={"query": "长江多长"}), reply(read={"docid": "notes.txt"}), even(body)]
        return steps[len(body["messages"]) // 2 - 1]

    server.respond = respond
    ran = invoke(server.url, *questions, "-p", "full", "--results", results, "--options", '{"temperature": null}')
    assert re.search(r"full +2/3 ", ran.stdout)
    assert all("长江全长6300公里" in lines(results)[0]["messages"][index]["content"] for index in (3, 5))
    assert "temperature" not in server.requests[0]


@contextmanager
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_keeps_finished_runs_and_does_not_wait(server, results, questions):
    returned, waited = threading.Event(), []

    def respond(body):
        if number(body) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            waited.append(not returned.wait(10))
            return refusal(400)
        return even(body)

    server.respond = respond
    with interruptible():
        ran = invoke(server.url, *questions, "-p", "full", "--results", results, "--concurrency", 1)
    returned.set()
    assert (ran.exit_code, any(waited)) == (130, False)
    assert [line["task"] for line in lines(results)] == ["1", "2"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["q.csv"], "Give --corpus"),
        (["--corpus", "notes"], "has no corpus"),
        (["--count", 0], "--count is 0"),
        (["--options", "[]"], "Give a JSON object"),
        (["--options", '{"model": "a"}'], "has 'model'"),
        (["--base-url", "nowhere"], "--base-url is"),
    ],
)
def test_the_command_names_a_mistake(server, arguments, problem):
    ran = invoke(server.url, *arguments)
    assert ran.exit_code == 1 and problem in ran.stderr


@pytest.mark.slow
def test_the_smallest_real_model_solves_some_lookup_tasks():
    service = akv.Service(akv.Engine(tiny.SMOLLM2, max_total_tokens=16384), akv.ChatTemplate(tiny.SMOLLM2))
    runs = evaluate(service, lookup_tasks(6, seed=7), ["full"]).runs["full"]
    assert 0 < sum(run.passed for run in runs) < 6
