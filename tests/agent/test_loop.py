"""The agent loop and the wrapper, over a real engine that says what each test scripts."""

import asyncio
import functools
import json
from itertools import pairwise
from typing import Literal

import httpx
import numpy as np
import openai
import pydantic
import pytest

import akvjax as akv
from akvjax.agent import (
    Agent,
    CachePolicy,
    CutOffError,
    FullContext,
    KeepResults,
    Never,
    PositionAbove,
    Summarise,
    Transcript,
    Trim,
    TurnLimitError,
    cost,
    drop_context,
    semantic_drop,
    steps,
    with_policy,
)
from akvjax.agent.functions import Function
from tests import tiny
from tests.scripts import call, saying
from tests.serving import servers
from tests.serving.servers import computed

POLICY = CachePolicy(selector=KeepResults(1), reposition=PositionAbove(900))
READS = [*(call("read", page=page) for page in range(4)), "Done."]


def read(page: int):
    return f"{page:0100}"


@pytest.fixture(scope="module")
def roomy_engine(tmp_path_factory):
    folder = tiny.write_config(tmp_path_factory.mktemp("agent"), max_position_embeddings=4096, num_hidden_layers=1)
    return akv.Engine(
        folder, load_format="dummy", max_total_tokens=8192, max_running_requests=1, chunked_prefill_size=128
    )


@pytest.fixture(scope="module")
def url(roomy_engine, template):
    with servers.in_thread(roomy_engine, template, cache_policy="rolling_drop:0") as url:
        yield f"{url}/v1"


@pytest.fixture
def service(engine, template):
    return akv.Service(engine, template)


def test_a_policy_gives_the_same_histories_in_every_place_that_it_can_run(url, engine, template, service):
    def loop(client):
        messages, tools = [{"role": "user", "content": "Go."}], Agent(service, [read])._schemas
        while (
            reply := client.chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message
        ).tool_calls:
            result = read(**json.loads(reply.tool_calls[0].function.arguments))
            messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}]
        return reply.content

    def behind_the_server():
        with servers.in_thread(engine, template, cache_policy=POLICY) as other:
            return loop(openai.OpenAI(base_url=f"{other}/v1", api_key="none"))

    client, waiting = openai.OpenAI(base_url=url, api_key="none"), openai.AsyncOpenAI(base_url=url, api_key="none")
    local, found = Agent(service, [read], policy=POLICY), []
    for way in (
        lambda: local.run("Go."),
        lambda: Agent(client, [read], policy=POLICY).run("Go."),
        lambda: Agent(client, [read], policy=POLICY, template=template).run("Go."),
        lambda: asyncio.run(Agent(waiting, [read], policy=POLICY).arun("Go.")),
        lambda: asyncio.run(Agent(service, [read], policy=POLICY).arun("Go.")),
        lambda: loop(with_policy(client, POLICY)),
        behind_the_server,
    ):
        with saying(engine, template, READS) as histories:
            assert way() == "Done."
        found.append(histories)
    assert all(histories == found[0] for histories in found)
    assert [op["drop"] for op in local.transcript.operations if op["drop"]] == [[2], [4], [6]]
    assert any(op["reposition"] for op in local.transcript.operations)
    usage = local.transcript.usage
    assert [computed(now) for now in usage[1:]] == [b["prompt_tokens"] - a["total_tokens"] for a, b in pairwise(usage)]


def test_functions_are_described_checked_and_may_fail_or_be_asynchronous(engine, template, service):
    async def convert(amount: float, unit: Literal["m", "ft"] = "m"):
        """Converts a length."""
        return {"inverse": 1 / amount, "unit": unit}

    calls = [call("convert", amount="2"), call("convert", amount=0), call("convert", amount=1, unit="x"), call("other")]
    agent = Agent(service, [convert], system="Be exact.")
    with saying(engine, template, ["\n".join(calls), "Done."]) as histories:
        with pytest.raises(akv.InputError, match="arun"):
            agent.run("Go.")
        assert asyncio.run(agent.arun()) == "Done."
    results = [message["content"] for message in agent.transcript.messages if message["role"] == "tool"]
    assert json.loads(results[0]) == {"inverse": 0.5, "unit": "m"}
    assert [
        word in result for word, result in zip(["ZeroDivisionError", "'ft'", "['convert']"], results[1:], strict=True)
    ] == [True] * 3
    assert all(
        part in template.decode(histories[0].tokens.tolist())
        for part in ("Be exact.", "Converts a length.", '"enum": ["m", "ft"]')
    )


def add(a: "int", b: int = 2, json: int = pydantic.Field(0, description="More.")) -> "Unknown":
    """Adds."""
    return a + b + json


class Finder:
    def __call__(self, a: int):
        return next(iter(()))


@pytest.mark.parametrize(
    ("function", "name", "parameters", "result"),
    [
        (add, "add", ["a", "b", "json"], "3"),
        (functools.partial(add, b=5), "add", ["a", "json"], "6"),
        (functools.update_wrapper(functools.partial(add, b=5), add), "add", ["a", "json"], "6"),
        (functools.cache(add), "add", ["a", "b", "json"], "3"),
        (Finder(), "Finder", ["a"], "Error: RuntimeError: StopIteration"),
        (lambda **more: [more, np.arange(2), b"x", "\udc80"], "<lambda>", [], '[{"a": 1}, [0, 1], "x", "?"]'),
    ],
)
def test_callables_of_every_kind(function, name, parameters, result):
    tool = Function(function)
    assert (tool.name, list(tool.schema["function"]["parameters"]["properties"])) == (name, parameters)
    assert asyncio.run(steps.run_async(tool.call('{"a": 1}'))) == result


def test_a_reply_that_is_cut_off_is_no_answer_and_can_be_asked_for_again(engine, template, service):
    agent = Agent(service, [read], max_tokens=20)
    agent.transcript = Transcript([{"role": "user", "content": "Go."}])
    with saying(engine, template, [READS[0], READS[0], "Done."]):
        with pytest.raises(CutOffError, match="tool_call"):
            agent.run()
        agent.options["max_tokens"] = 200
        assert agent.run() == "Done." and len(agent.transcript.messages) == 4
    with pytest.raises(akv.InputError, match="Use policy"):
        Agent(service, polcy=Trim())


def test_a_policy_that_follows_a_baseline_changes_nothing_earlier(engine, template, service):
    with saying(engine, template, [*READS, READS[0], "Done."]):
        (first := Agent(service, [read], policy=FullContext())).run("Go.")
        Agent(service, [read], policy=POLICY, transcript=first.transcript).run("More.")
    assert [op["after"] for op in first.transcript.operations] == [12]


def test_a_streamed_baseline_gets_no_default_policy_and_a_summary_keeps_the_latest_task(url, engine, template):
    create = with_policy(openai.OpenAI(base_url=url, api_key="none"), Summarise(at=150)).chat.completions.create
    messages = [
        {"role": role, "content": text} for role, text in (("user", "One."), ("assistant", "Yes."), ("user", "Two."))
    ]
    with saying(engine, template, ["The summary."] * 9) as histories:
        for size in 800, 1, 1, 1:
            messages += [{"role": "assistant", "content": "~" * size}, {"role": "tool", "content": "ok"}]
            list(create(model="m", messages=messages, stream=True, max_tokens=1))
    texts = [template.decode(history.tokens.tolist()) for history in histories]
    assert ["Write a summary" in text for text in texts] == [True, False, True, False, False, False]
    assert all(part in texts[-1] for part in ("One.", "Two.", "The summary.")) and not any(
        h.operations for h in histories
    )


def test_a_saved_agent_resumes_as_if_it_had_never_stopped(engine, template, service, tmp_path):
    def interrupted(page: int):
        ran.append(page)
        if ran == [0, 1, 2]:
            raise KeyboardInterrupt
        return read(page)

    interrupted.__name__, ran, path = "read", [], tmp_path / "agent.json"
    replies = [READS[0], "\n".join(READS[1:3]), *READS[3:]]
    with saying(engine, template, replies) as expected:
        Agent(service, [read], policy=POLICY).run("Go.")
    with saying(engine, template, replies) as found:
        agent = Agent(service, [interrupted], policy=POLICY)
        with pytest.raises(KeyboardInterrupt):
            agent.run("Go.")
        agent.transcript.save(path)
        agent = Agent(service, [interrupted], policy=POLICY, transcript=Transcript.load(path), max_turns=1)
        with pytest.raises(TurnLimitError):
            agent.run()
        assert agent.run() == agent.run() == "Done."
    assert found == expected and ran == [0, 1, 2, 2, 3]
    del agent.transcript.messages[1:3]
    with pytest.raises(akv.InputError, match="earlier message"):
        agent.run("More.")


def test_a_transcript_of_version_1_opens_and_others_are_refused(tmp_path):
    saved = {
        "version": 1,
        "messages": [{"role": "user", "content": "海"}],
        "operations": [{"after": 0, "drop": [0], "reposition": True}],
        "usage": [{"prompt_tokens": 3, "completion_tokens": 1}],
        "settled": 1,
        "digest": "b91eab95d6c901aa26692710ca59d8c354786a715d5c6a4ceb1598f64eaf74b0",
        "own": [],
        "withheld": [],
        "tokens": 4,
        "summary": "",
        "summarised": 0,
    }
    (path := tmp_path / "saved.json").write_text(json.dumps(saved, ensure_ascii=False), "utf-8-sig")
    assert Transcript.load(path).to_json() == saved and Transcript.load(path).digest_of(1) == saved["digest"]
    for text, named in (
        (json.dumps(saved | {"version": 2}), "version 2"),
        (json.dumps(saved | {"own": 3}), "own"),
        (json.dumps(saved | {"operations": [{"after": None}]}), "after has None"),
        ("{", "saved.json"),
    ):
        path.write_text(text)
        with pytest.raises(akv.InputError, match=named):
            Transcript.load(path)


def test_the_baselines_edit_text_get_no_default_policy_and_summarise_from_the_cache(url, engine, template):
    def play(policy, replies):
        engine.flush()
        agent = Agent(openai.OpenAI(base_url=url, api_key="none"), [read], policy=policy)
        with saying(engine, template, replies) as histories:
            assert agent.run("Go.") == "Done."
        assert not any(history.operations for history in histories) and len(agent.transcript.messages) == 10
        return agent.transcript.usage, template.decode(histories[-1].tokens.tolist())

    (full, whole), (trimmed, short) = play(FullContext(), READS), play(Trim(2), READS)
    assert [read(page) in short for page in range(4)] == [False, False, True, True] and read(0) in whole
    assert cost(trimmed).input > cost(full).input
    usage, text = play(Summarise(at=full[2]["total_tokens"]), [*READS[:3], "Read two.", *READS[3:]])
    assert [part in text for part in ("Go.", "Read two.", read(1), read(2))] == [True, True, False, True]
    assert usage[3]["prompt_tokens_details"]["cached_tokens"] >= usage[2]["total_tokens"]


def test_the_loop_runs_a_cache_tool_and_answers_a_repeat_from_its_note(engine, template, service):
    path = {"message_id": 2, "verdict": "failed", "reason": "blank"}
    agent = Agent(service, [read], policy=CachePolicy(selector=semantic_drop))
    with saying(
        engine, template, [READS[0], call("semantic_drop", paths=[path], reposition=True), READS[0], "Done."]
    ) as histories:
        agent.run("Go.")
    assert agent.transcript.operations == [{"after": 4, "drop": [2], "reposition": True}]
    assert agent.transcript.messages[6]["content"].endswith("failed: blank")
    assert f"[message_id: 2]\n{read(0)}" in template.decode(histories[-1].tokens[histories[-1].dropped[0]].tolist())


def test_a_wrapped_loop_never_sees_the_cache_tool_and_can_be_resumed(url, engine, template):
    async def converse():
        client, messages, seen = (
            openai.AsyncOpenAI(base_url=url, api_key="none"),
            [{"role": "user", "content": "Go."}],
            [],
        )
        saved = Transcript().to_json()
        for _ in range(5):
            wrapped = with_policy(client, policy, transcript=Transcript.from_json(json.loads(json.dumps(saved))))
            reply = (
                (await wrapped.chat.completions.create(model="m", messages=messages, tools=tools)).choices[0].message
            )
            seen.append([each.function.name for each in reply.tool_calls or ()])
            messages += [reply.to_dict(), {"role": "tool", "content": "long"}]
            saved = wrapped.transcript.to_json()
        return seen, saved["operations"], saved["usage"]

    policy, tools = (
        CachePolicy(selector=drop_context, reposition=Never()),
        [{"type": "function", "function": {"name": "read"}}],
    )
    mixed = f"{READS[2]}\n{call('drop_context', message_ids=[6])}"
    with saying(
        engine, template, [READS[0], call("drop_context", message_ids=[2]), READS[1], mixed, READS[3], "Done."]
    ):
        seen, operations, usage = asyncio.run(converse())
    assert seen == [["read"]] * 4 + [[]]
    assert all(now["prompt_tokens"] - computed(now) == before["total_tokens"] for before, now in pairwise(usage))
    assert [(op["after"], op["drop"]) for op in operations] == [(4, [2]), (8, [6])]


def test_editing_an_earlier_message_is_an_error_and_a_failed_call_leaves_no_trace(url, engine):
    create = with_policy(openai.OpenAI(base_url=url, api_key="none")).chat.completions.create
    messages = [{"role": "user", "content": "Go."}]
    with pytest.raises(openai.BadRequestError):
        create(model="m", messages=[{"role": "user", "content": "~" * 5000}])
    assert list(create(model="m", messages=messages, max_tokens=1, stream=True))[-1].usage.completion_tokens == 1
    messages[0]["content"] = "Stop."
    with pytest.raises(akv.InputError, match=r"messages\[0\] is missing or has changed"):
        create(model="m", messages=messages)


@pytest.mark.parametrize("details", [{"cached_tokens": 0, "drop_skipped_tokens": 0}, {"cached_tokens": 0}])
def test_the_papers_server_gets_its_own_spelling_and_one_that_ignores_it_is_noticed(template, details):
    def respond(request):
        if request.url.path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": "m", "max_model_len": 100}]})
        if request.url.path == "/v1/cache/plan":
            return httpx.Response(404, json={})
        sent.append(json.loads(request.content))
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": details}
        return httpx.Response(
            200, json={"choices": [{"message": {"role": "assistant", "content": "Done."}}], "usage": usage}
        )

    def run(**options):
        messages = [{"role": role, "content": "fox" * 9} for role in ("user", "assistant", "tool", "assistant", "tool")]
        client = openai.OpenAI(
            base_url="http://127.0.0.1/v1",
            api_key="none",
            http_client=httpx.Client(transport=httpx.MockTransport(respond)),
        )
        return Agent(
            client, policy=CachePolicy(selector=KeepResults(1)), transcript=Transcript(messages), **options
        ).run()

    sent = []
    with pytest.raises(akv.InputError, match="Give template="):
        run()
    if "drop_skipped_tokens" in details:
        assert run(template=template) == "Done."
    else:
        with pytest.raises(akv.InputError, match="ignored the cache operations"):
            run(template=template)
    assert (sent[0]["drop_message"], sent[0]["reposition"]) == ({"4": [2]}, [4])
