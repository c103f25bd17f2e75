"""`drop_rule`, `cache_policy` and `/v1/cache/plan`, over HTTP."""

import httpx
import pytest

import akvjax as akv
from akvjax.agent import CachePolicy, EveryTurns, KeepTurns
from tests import tiny
from tests.serving import servers
from tests.serving.servers import BODY, MESSAGES, computed, events


def conversation(roles):
    names = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": names[letter], "content": f"fox {index}"} for index, letter in enumerate(roles)]


def entries(messages, **selected):
    return [
        {"role": message["role"], "content": None} | selected.get(f"_{n}", {}) for n, message in enumerate(messages)
    ]


@pytest.fixture
def dropped(post, send, template):
    """The text that a request drops, by the message after which it does. Its echo must repeat it as `cache`."""

    def ask(rendered=None, **fields):
        answer, rendered = post(**fields).json(), rendered or fields["messages"]
        again = post(messages=rendered, cache=answer["cache"]["ops"]).json()
        assert (again["cache"], computed(again["usage"])) == (answer["cache"], 1)
        history, ends = template.history(rendered, answer["cache"]["ops"]), [s.stop for s in template.spans(rendered)]
        return {
            ends.index(drop.at): [template.tokenizer.decode(history.tokens[a:b].tolist(), False) for a, b in drop.spans]
            for drop in history.operations
            if hasattr(drop, "spans")
        }

    return ask


def test_a_message_drop_is_drop_message(post):
    rule = {"type": "message_drop", "drop_messages": {"3": ["1", 2.0], "7": [0]}}
    expected = [{"after": 3, "drop": [1, 2], "reposition": True}]
    assert post(drop_rule=rule, reposition=[3]).json()["cache"]["ops"] == expected


def test_the_trigger_the_system_message_and_every_message_can_be_dropped(post, template):
    answer = post(drop_message={"3": [0, 1, 2, 3]}, reposition=[3]).json()
    left = 1 + answer["usage"]["prompt_tokens"] - template.spans(MESSAGES)[-1].stop
    assert (answer["cache"]["active_tokens"], answer["cache"]["next_position"]) == (left, left)


def test_a_thinking_drop_takes_each_reasoning_at_its_own_end_and_leaves_the_tags(dropped, post):
    messages = conversation("uauau")
    messages[1] |= {"reasoning_content": "the rain"}
    messages[3] |= {"content": "<think>lazy dogs</think>so"}
    rendered = [messages[0], {"role": "assistant", "content": "<think>\nthe rain\n</think>\n\nfox 1"}, *messages[2:]]
    assert dropped(rendered, messages=messages, drop_rule={"type": "thinking_drop"}) == {
        1: ["the rain"],
        3: ["lazy dogs"],
    }
    assert post(drop_rule={"type": "thinking_drop"}).json()["cache"]["ops"] == []


def test_a_text_drop_takes_whole_tokens_inside_the_chosen_occurrences(dropped):
    messages = [*conversation("su"), {"role": "assistant", "content": "11111 quick 2 quick"}, *conversation("ut")]
    selected = entries(
        messages,
        _1={"content": ["x 1", "fox"]},
        _2={"content": ["11", "1 q", "2 quick"], "occurrence": [2, 1, "1"]},
        _3={"content": ""},
    )
    found = dropped(messages=messages, drop_rule={"type": "text_drop", "drop_messages": selected})
    assert found == {3: ["<|im_start|>user\nfox 1<|im_end|>\n", "11", "1 ", "2 quick"]}  # "qu" is one token


def test_a_keep_text_drop_keeps_what_messages_still_holds_matching_from_the_right(dropped, post):
    full = [MESSAGES[0], *({"role": "user", "content": text} for text in ("1 2 3", "1 2 1 2 3", "4"))]
    rule = {"type": "keep_text_drop", "full_messages": full}
    found = dropped(
        full, messages=[full[0], {"role": "user", "content": "1 2"}, full[3]], drop_rule=rule, reposition=[3]
    )
    assert found == {3: ["<|im_start|>user\n1 2 3<|im_end|>\n", "1 2 ", " 3"]}
    other = [{"role": "user", "name": "else", "content": "4"}]
    assert post(messages=other, drop_rule=rule).json()["error"]["param"] == "drop_rule.full_messages"
    forced = post(messages=other, drop_rule=rule | {"force": True}, reposition=[3]).json()
    assert forced["cache"] == post(messages=other).json()["cache"]


@pytest.mark.parametrize(
    ("roles", "options", "drops"),
    [
        ("suatatat", {"keep": 2}, {7: [3]}),
        ("suatttat", {"keep": 1}, {7: [3, 4, 5]}),  # none goes before the model has replied to it
        ("suattattt", {"keep": 3}, {7: [3], 8: [4]}),
        ("suatat", {"keep": 0}, {5: [3]}),
        ("suauauau", {"keep": 1, "roles": ["user"]}, {5: [3], 7: [5]}),
        ("suauauau", {"keep": 1}, {}),
        ("u" + "at" * 14, {}, {26: [2], 28: [4]}),
    ],
)
def test_a_rolling_drop(post, roles, options, drops):
    answer = post(messages=conversation(roles), cache_policy={"type": "rolling_drop", **options}).json()
    assert answer["cache"]["ops"] == [
        {"after": after, "drop": ids, "reposition": False} for after, ids in drops.items()
    ]


def test_a_default_policy_carries_a_conversation_past_the_position_limit_on_new_tokens_alone(engine, template):
    service = akv.Service(engine, template, cache_policy="rolling_drop:2")
    messages, before, moves = conversation("su"), None, []
    for turn in range(24):
        messages += [{"role": "assistant", "content": "~"}, {"role": "tool", "content": f"{turn:090}"}]
        answer = service.chat({"messages": messages, "max_tokens": 1})
        usage, cache = answer["usage"], answer["cache"]
        assert before is None or computed(usage) == usage["prompt_tokens"] - before["usage"]["prompt_tokens"]
        assert before is None or cache["ops"][: len(before["cache"]["ops"])] == before["cache"]["ops"]
        before, moves = answer, [op["after"] for op in cache["ops"] if op["reposition"]]
    assert usage["prompt_tokens"] > 2048 and len(moves) >= 3
    spans = template.spans(messages)
    assert spans[moves[0] - 1].stop <= 0.75 * 1024 < spans[moves[0]].stop
    with pytest.raises(akv.InputError) as raised:
        service.chat({"messages": messages, "cache_policy": {"type": "rolling_drop", "keep": 2, "reposition_at": 9999}})
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")


def test_a_default_policy_yields_to_any_cache_field_and_adds_no_usage_chunk(engine, template):
    policy, body = CachePolicy(EveryTurns(2), KeepTurns(1, "both")), BODY | {"messages": conversation("suatatat")}
    with servers.in_thread(engine, template, cache_policy=policy) as url:
        plain, none, own, same = (
            events(httpx.post(f"{url}/v1/chat/completions", json=body | {"stream": True} | fields))[-1]
            for fields in ({}, {"cache": []}, {"cache_policy": "rolling_drop:2"}, {"cache_policy": policy.to_json()})
        )
    assert plain["cache"]["ops"] == same["cache"]["ops"] == [{"after": 5, "drop": [2, 3], "reposition": False}]
    assert (none["cache"]["ops"], own["cache"]["ops"][0]["drop"]) == ([], [3])
    assert ["usage" in chunk for chunk in (plain, none, own)] == [False, True, True]


def test_a_plan_has_the_echo_and_each_messages_span_and_runs_no_model(send, post, engine, template, monkeypatch):
    messages = [*MESSAGES[:2], MESSAGES[2] | {"reasoning_content": "hm"}, MESSAGES[3]]
    fields = {"messages": messages, "drop_message": {"3": [0, 1]}}
    answer, spans = post(**fields).json(), template.spans(MESSAGES)
    monkeypatch.delattr(type(engine), "submit")
    plan = send("cache/plan", **BODY | fields).json()
    assert plan.items() >= answer["cache"].items() and plan["prompt_tokens"] == answer["usage"]["prompt_tokens"]
    assert [message["span"] for message in plan["messages"]] == [[span.start, span.stop] for span in spans]
    assert [message["active_tokens"] for message in plan["messages"]] == [1, 0, len(spans[2]), len(spans[3])]
    assert [message["omitted"] for message in plan["messages"]] == [[], [], ["reasoning_content"], []]
    long = send("cache/plan", messages=[{"role": "user", "content": "~" * 2000}]).json()
    assert long["peak_position"] > long["position_limit"] == 1024


def test_the_protocols_table_of_usage_counts(send):
    def counts(ids, cache=None, max_tokens=1):
        answer = send("completions", prompt=ids, cache=cache, max_tokens=max_tokens, logit_bias={"7": 100}).json()
        usage, names = answer["usage"], ("cached_tokens", "repos_tokens", "drop_skipped_tokens")
        echoes.append(answer["cache"])
        return usage["prompt_tokens"], *(usage["prompt_tokens_details"][name] for name in names), computed(usage)

    cache, echoes = [{"after": 639, "drop": [[120, 420]], "reposition": True}], []
    assert counts(tiny.fresh(1, 643), cache) == (643, 0, 0, 0, 643)
    counts((ids := tiny.fresh(2, 643))[:440])
    assert counts(ids, cache) == (643, 420, 20, 0, 203)
    assert counts(ids, cache, max_tokens=18) == (643, 342, 0, 300, 1)
    assert counts(ids + [7] * 17 + tiny.fresh(3, 53), cache) == (713, 360, 0, 300, 53)
    assert echoes[0] == {"ops": cache, "active_tokens": 343, "next_position": 343}


@pytest.mark.parametrize("cache", [[], [{"after": 29, "drop": [3, 4, [9, 12]], "reposition": True}]])
def test_the_same_request_twice_counts_its_last_token_once_even_if_it_ends_in_an_operation(send, cache):
    first, second = (send("completions", prompt=tiny.fresh(0, 30), cache=cache, seed=1).json() for _ in range(2))
    assert (computed(first["usage"]), computed(second["usage"])) == (30, 1)
    assert first["choices"] == second["choices"]


def text_drop(**entry):
    return {"drop_rule": {"type": "text_drop", "drop_messages": entries(MESSAGES, _1=entry)}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"drop_rule": "thinking_drop"}, "drop_rule"),
        ({"drop_rule": {"type": "other"}}, "drop_rule.type"),
        ({"drop_rule": {"type": "thinking_drop", "force": True}}, "drop_rule"),
        ({"drop_rule": {"type": "message_drop"}}, "drop_rule.drop_messages"),
        ({"drop_rule": {"type": "message_drop", "drop_messages": {"1": [2]}}}, "drop_rule.drop_messages['1']"),
        ({"drop_rule": {"type": "text_drop", "drop_messages": []}}, "drop_rule.drop_messages"),
        (text_drop(content="absent"), "drop_rule.drop_messages[1].content"),
        (text_drop(content="quick", occurrence=2), "drop_rule.drop_messages[1].content"),
        (text_drop(content="quick", occurrence=0), "drop_rule.drop_messages[1].occurrence"),
        (text_drop(content=["quick"], occurrence=1), "drop_rule.drop_messages[1].occurrence"),
        (text_drop(content=[1]), "drop_rule.drop_messages[1].content"),
        (text_drop(role="tool"), "drop_rule.drop_messages[1].role"),
        (text_drop(text="quick"), "drop_rule.drop_messages[1]"),
        (
            {"drop_rule": {"type": "keep_text_drop", "full_messages": [{"role": "x"}]}},
            "drop_rule.full_messages[0].role",
        ),
        ({"drop_rule": {"type": "keep_text_drop", "full_messages": MESSAGES, "force": 1}}, "drop_rule.force"),
        ({"drop_rule": {"type": "thinking_drop"}, "drop_message": {}}, "drop_message"),
        ({"drop_rule": {"type": "thinking_drop"}, "cache": []}, "drop_rule"),
        ({"cache_policy": "rolling_drop", "reposition": [1]}, "reposition"),
        ({"cache_policy": "rolling drop"}, "cache_policy"),
        ({"cache_policy": {"keep": 2}}, "cache_policy.type"),
        ({"cache_policy": {"type": "rolling_drop", "kept": 2}}, "cache_policy"),
        ({"cache_policy": {"type": "rolling_drop", "keep": True}}, "cache_policy.keep"),
        ({"cache_policy": {"type": "rolling_drop", "reposition_at": -1}}, "cache_policy.reposition_at"),
        ({"cache_policy": {"type": "rolling_drop", "roles": "user"}}, "cache_policy.roles"),
        ({"cache_policy": {"type": "custom", "trigger": {"type": "keep_turns"}}}, "cache_policy.trigger.type"),
        ({"cache_policy": {"type": "custom", "selector": {"type": "keep_tokens"}}}, "cache_policy.selector.tokens"),
        ({"cache": [{"after": 1, "drop_tokens": [[5, 900]]}]}, "cache"),
        ({"cache": [{"after": 1, "drop_tokens": [[5, 3]]}]}, "cache[0].drop_tokens"),
        ({"drop_mesage": {}}, "drop_mesage"),
        ({"reposition_after": [1]}, "reposition_after"),
        ({"cache-policy": "rolling_drop"}, "cache-policy"),
        ({"preserve_thinking_history": True}, "preserve_thinking_history"),
    ],
)
def test_a_refusal_is_a_400_that_names_the_field(send, fields, param):
    for route in "chat/completions", "cache/plan":
        response = send(route, **BODY | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}
