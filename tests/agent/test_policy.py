import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from akvjax import InputError
from akvjax.agent import (
    PRICES,
    CachePolicy,
    EachResult,
    EveryTurns,
    KeepReads,
    KeepResults,
    KeepTokens,
    KeepTurns,
    ModelAsks,
    Never,
    PositionAbove,
    Prices,
    TokensAbove,
    Trim,
    cost,
    drop_context,
    semantic_drop,
)
from akvjax.chat.messages import read_messages


def calling(*calls):
    made = [{"id": "same", "function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    return {"role": "assistant", "tool_calls": made}


def agent(*results):
    """A task, then a turn with each of these numbers of results."""
    messages = [{"role": "system", "content": "rules"}, {"role": "user", "content": "task"}]
    for turn, count in enumerate(results):
        messages.append(calling(*(("look", {"at": [turn, number]}) for number in range(count))))
        messages += [{"role": "tool", "content": f"result {turn}", "tool_call_id": "same"}] * count
    return messages


def operations(policy, messages, limit=1000):
    """By trigger, where each message has ten tokens."""
    found = policy.operations(messages, [range(10 * n, 10 * n + 10) for n in range(len(messages))], limit)
    return {op["after"]: op["drop"] + ["repos"] * op["reposition"] for op in found}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [  # turns: 2 [3], 4 [5 6], 7 [8], 9 [10 11]
        (CachePolicy(), {}),
        (CachePolicy(selector=KeepResults(3)), {8: [3], 10: [5], 11: [6]}),
        (CachePolicy(selector=KeepTurns(2)), {8: [3], 10: [5, 6]}),
        (CachePolicy(EveryTurns(), KeepTurns(2, "both")), {8: [2, 3], 11: [4, 5, 6]}),
        (CachePolicy(EveryTurns(2), KeepTurns(0, "assistant")), {6: [2], 11: [4, 7]}),
        (CachePolicy(TokensAbove(80), KeepTokens(70)), {8: [3, 5], 10: [6, 8]}),
        (CachePolicy(selector=KeepResults(3), reposition=PositionAbove(100)), {8: [3], 10: [5, "repos"], 11: [6]}),
        (
            CachePolicy(selector=KeepResults(3), reposition=PositionAbove(95)),
            {8: [3], 9: ["repos"], 10: [5, "repos"], 11: [6, "repos"]},
        ),
        (CachePolicy(selector=KeepResults(2), reposition=EveryTurns(3)), {6: [3], 8: [5, "repos"], 10: [6], 11: [8]}),
        (CachePolicy(Never()), {}),
        (CachePolicy(lambda context: context.now == 6, lambda context: [1, 3, 5, 3]), {6: [1, 3]}),
    ],
)
def test_each_kind_of_part(policy, expected):
    assert operations(policy, agent(1, 2, 1, 2)) == expected


TRIGGERS = st.sampled_from([EachResult(), EveryTurns(1), EveryTurns(3), TokensAbove(300), PositionAbove(), Never()])
TARGETS = st.sampled_from(["results", "assistant", "both"])
SELECTORS = (
    st.builds(KeepResults, st.integers(0, 4))
    | st.builds(KeepTurns, st.integers(0, 3), TARGETS)
    | st.builds(KeepTokens, st.integers(0, 500), TARGETS)
)


@given(policy=st.builds(CachePolicy, TRIGGERS, SELECTORS, TRIGGERS), turns=st.lists(st.integers(0, 3), max_size=8))
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
def test_no_turn_changes_the_past_and_a_policy_sees_the_historys_own_counts(template, policy, turns):
    def watching(context):
        seen[:] = context.active_tokens, context.next_position
        return policy.trigger(context)

    earlier, seen = [], []
    assert CachePolicy.from_json(json.dumps(policy.to_json())) == policy
    for count in range(len(turns) + 1):
        messages = agent(*turns[:count])
        spans, last = template.spans(messages), len(messages) - 1
        found = CachePolicy(watching, policy.selector, policy.reposition).operations(messages, spans, 600)
        assert found[: len(earlier)] == earlier and len({op["after"] for op in found}) == len(found)
        for op in found:
            assert all(
                any(m["role"] == "assistant" for m in messages[index + 1 : op["after"] + 1]) for index in op["drop"]
            )
        history, earlier = template.history(messages, [op for op in found if op["after"] < last]), found
        assert seen == [
            count - (len(history) - spans[-1].stop) for count in (history.active_tokens, history.next_position)
        ]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: CachePolicy(selector=12), "selector is 12"),
        (lambda: CachePolicy(trigger=EachResult), "trigger is"),
        (lambda: KeepTurns(2, "tools"), "target is 'tools'"),
        (lambda: EveryTurns(0), "turns is 0"),
        (lambda: CachePolicy(selector=lambda _: [9]).operations(agent(1)), "selector gave 9"),
        (lambda: CachePolicy(TokensAbove(5)).operations(agent(1)), "counts tokens"),
        (lambda: CachePolicy(selector=KeepResults(0)).operations(agent(1, 1), [range(9)] * 6), "limit is not known"),
        (lambda: CachePolicy(selector=lambda _: []).to_json(), "selector is code"),
        (lambda: cost({"prompt_tokens": 1, "completion_tokens": 1}, "other"), "no prices for 'other'"),
        (lambda: cost([{}]), "no prompt_tokens"),
    ],
)
def test_mistakes_are_named(make, named):
    with pytest.raises(InputError, match=named):
        make()


def test_the_short_spelling():
    assert CachePolicy.from_json("rolling_drop") == CachePolicy.from_json("rolling_drop:12") == CachePolicy()
    assert CachePolicy.from_json("rolling_drop:0:96000") == CachePolicy(
        selector=KeepResults(0), reposition=PositionAbove(96000)
    )


def ask(policy, messages, name, **arguments):
    """The answer to a call, with the call and that answer added to `messages`."""
    earlier = policy.operations(messages)
    messages.append(calling((name, arguments)))
    answer = policy.answer(read_messages(messages), earlier, {"name": name, "arguments": arguments})
    messages.append({"role": "tool", "content": answer or "run"})
    return answer


def test_drop_context_drops_visible_results_and_one_bad_id_rejects_the_call():
    policy, messages = CachePolicy(ModelAsks(), drop_context, Never()), agent(1, 2)
    assert ask(policy, messages, "drop_context", message_ids=[5, 3], reposition=True) == "Dropping messages [5, 3]."
    for ids in [6, 3], [1], [4], [99], ["6"], [True], [], [6] * 65, 6:
        assert ask(policy, list(messages), "drop_context", message_ids=ids).endswith("Valid message ids: [6, 8].")
    ask(policy, messages, "drop_context", message_ids=[6, 3])
    assert policy.operations(messages) == [{"after": 8, "drop": [3, 5], "reposition": True}]
    labelled, tools = policy.prepare(messages, [])
    assert [m["content"] for m in labelled[1:4:2]] == ["task", "[message_id: 3]\nresult 0"] and tools == [
        drop_context.schema
    ]


def test_a_repos_that_the_model_asks_for_waits_for_its_drop():
    policy, messages = CachePolicy(EveryTurns(3), drop_context, Never()), agent(1)
    ask(policy, messages, "drop_context", message_ids=[3], reposition=True)
    ask(policy, messages, "look")
    assert policy.operations(messages) == [{"after": 7, "drop": [3], "reposition": True}]


def test_semantic_drop_answers_repeats_of_failed_and_resolved_calls_from_their_notes():
    policy, messages = CachePolicy(selector=semantic_drop, reposition=Never()), agent(3)
    paths = [
        {"message_id": 3 + n, "verdict": v, "reason": f"why {n}"}
        for n, v in enumerate(["failed", "irrelevant", "resolved"])
    ]
    assert ask(policy, list(messages), "semantic_drop", paths=[paths[0] | {"verdict": "dull"}]).startswith("Error")
    ask(policy, messages, "semantic_drop", paths=paths)
    assert policy.operations(messages) == [{"after": 7, "drop": [3, 4, 5], "reposition": False}]
    answers = [ask(policy, messages, "look", at=[0, number]) for number in range(4)]
    assert [answer and answer.split(" as ")[1] for answer in answers] == [
        "failed: why 0",
        None,
        "resolved: why 2",
        None,
    ]


def test_trim():
    def kept(policy):
        return [message.get("content", "call") for message in policy.apply(agent(1, 2, 1, 1))[2:]]

    assert kept(Trim(2, placeholder="")) == ["call", "", "call", "", "", "call", "result 2", "call", "result 3"]
    assert kept(Trim(2, "both")) == ["call", "result 2", "call", "result 3"]
    assert (kept(Trim(1, every=2)), kept(Trim(3, every=2))) == (kept(Trim(2)), kept(Trim(4)))


def test_repositioned_tokens_cost_as_cache_hits_and_skipped_ones_nothing(monkeypatch):
    details = {"cached_tokens": 420, "repos_tokens": 20, "drop_skipped_tokens": 300}
    usage = {"prompt_tokens": 943, "completion_tokens": 10, "prompt_tokens_details": details}
    monkeypatch.setitem(PRICES, "mine", Prices(input=1e6, cached=1e5, output=4e6))
    assert cost(usage, "mine") == (203, 44, 40)
    assert cost([usage, {"prompt_tokens": 7, "completion_tokens": 0}], PRICES["mine"]).total == 294


def test_keep_reads_drops_each_message_once_its_tokens_times_its_age_pass_the_allowance():
    messages = agent(1, 1, 1, 1, 1)
    edges = [0, 1, 2, 12, 22, 32, 132, 142, 152, 162, 172, 182, 192]  # the second result is long
    spans = list(map(range, edges, edges[1:]))

    def drops(**options):
        found = CachePolicy(selector=KeepReads(**options)).operations(messages, spans, 1000)
        return {operation["after"]: operation["drop"] for operation in found}

    assert drops(results=30) == {7: [5], 11: [3]}
    assert drops(results=30, keep=2) == {9: [5], 11: [3]}
    assert drops(assistant=25) == {9: [2], 11: [4]}
    assert drops(repeats=True) == {}
    messages[9] = messages[3]
    assert drops(repeats=True) == {9: [3]}
    policy = CachePolicy(selector=KeepReads(None, 7, 2, True))
    assert CachePolicy.from_json(json.dumps(policy.to_json())) == policy


def test_a_mistyped_target_is_refused():
    with pytest.raises(InputError, match="target is 'result'"):
        operations(CachePolicy(selector=lambda context: context.candidates("result")), agent(1, 1))


@given(
    talk=st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), st.integers(0, 3)), min_size=1),
    selector=st.builds(KeepReads, *[st.none() | st.integers(0, 6)] * 2, st.integers(0, 2), st.booleans()),
    trigger=st.sampled_from([EachResult(), EveryTurns(2), TokensAbove(0)]),
    roles=st.sampled_from([["tool"], ["user"], ["tool", "user"]]),
)
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
def test_keep_reads_drops_what_asking_about_every_message_each_time_would(talk, selector, trigger, roles):
    def asking(context):
        for index in context.until_turn(context.turn - selector.keep, "both"):
            allowance = selector.assistant if talk[index][0] == "assistant" else selector.results
            reads = context.tokens(index) * (context.turn - context.turn_of(index))
            if (allowance is not None and reads > allowance) or (selector.repeats and context.is_repeated(index)):
                yield index

    messages = [{"role": role, "content": "a" * size} for role, size in talk]
    spans = [range(4 * index, 4 * index + size) for index, (_, size) in enumerate(talk)]
    found, expected = (
        CachePolicy(trigger, one, roles=roles).operations(messages, spans, 99) for one in (selector, asking)
    )
    assert found == expected
