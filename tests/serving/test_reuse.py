"""What a turn computes, where templates rewrite history and replies tokenise differently."""

import json
from itertools import pairwise

import numpy as np
import pytest

import akvjax as akv
from akvjax.agent import CachePolicy, EachResult, KeepResults
from tests import published, scripts, tiny
from tests.serving.servers import computed

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def shared_length(first, second):
    length = min(len(first), len(second))
    return int(np.append(np.asarray(first[:length]) != np.asarray(second[:length]), True).argmax())


def three_turns(engine, template, reply, follower="user", **fields):
    """The responses in a conversation where the model always says `reply`."""
    service, messages, answers = akv.Service(engine, template), [{"role": "user", "content": "go"}], []
    with scripts.saying(engine, template, [reply] * 3):
        for _ in range(3):
            answers.append(service.chat({"messages": messages, **fields}))
            messages += [answers[-1]["choices"][0]["message"], {"role": follower, "content": "on"}]
    return answers


def lost(answers):
    """How many tokens of each turn's prompt and reply the next one did not reuse."""
    usages = [answer["usage"] for answer in answers]
    return [one["total_tokens"] - (two["prompt_tokens"] - computed(two)) for one, two in pairwise(usages)]


def test_where_a_reply_tokenises_differently_only_the_tail_is_computed_and_warm_equals_cold(engine, template):
    service, reply = akv.Service(engine, template), "1234 quick"
    first = {"messages": [{"role": "user", "content": "go"}], "max_tokens": 9, "temperature": 0, "logprobs": True}
    spelled = [template.tokenizer.encode(character).ids[0] for character in reply]
    engine.generate(template.history(first["messages"]).append(spelled), akv.Sampling(max_tokens=1))
    second = first | {"messages": [*first["messages"], {"role": "assistant", "content": reply}, *first["messages"]]}
    warm, _, cold = service.chat(second), engine.flush(), service.chat(second)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == len(template.history(first["messages"])) + len(
        "1234 "
    )
    found, expected = (
        [token["logprob"] for token in each["choices"][0]["logprobs"]["content"]] for each in (warm, cold)
    )
    assert found == pytest.approx(expected, abs=1e-4)


def test_qwen3s_empty_think_block_costs_the_reply_unless_history_is_preserved(engine, tmp_path):
    template = akv.ChatTemplate(published.write_tokenizer(tmp_path, "qwen3"))
    block_and_reply = len(template.tokenizer.encode("<think>\n\n</think>\n\n123").ids)
    assert lost(three_turns(engine, template, "123", reasoning_effort="none")) == [block_and_reply] * 2
    options = {"chat_template_kwargs": {"enable_thinking": False}, "cache_policy": "rolling_drop"}
    assert lost(three_turns(engine, template, "123", **options)) == [0, 0]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\nhm \n</think>\n\nSo."),
        ("qwen3-thinking-2507", "hm \n</think>\n\nSo."),
        ("minimax-m2.7", "hm \n</think>\n\nSo."),
        ("gpt-oss", "<|channel|>analysis<|message|>hm <|end|><|start|>assistant<|channel|>final<|message|>So."),
    ],
)
def test_a_policy_keeps_reasoning_so_that_all_of_a_reply_is_reused(engine, tmp_path, name, reply):
    template = akv.ChatTemplate(published.write_tokenizer(tmp_path, name))
    stripped, _, kept = (
        three_turns(engine, template, reply),
        engine.flush(),
        three_turns(engine, template, reply, cache_policy="rolling_drop"),
    )
    assert kept[0]["choices"][0]["message"] == {"role": "assistant", "content": "So.", "reasoning_content": "hm "}
    assert min(lost(stripped)) > 5 and lost(kept) == [0, 0]


def test_reasoning_effort_reaches_the_template(engine, tmp_path):
    template = akv.ChatTemplate(published.write_tokenizer(tmp_path, "gpt-oss"))
    with scripts.saying(engine, template, ["a"]) as histories:
        akv.Service(engine, template).chat(
            {"messages": [{"role": "user", "content": "go"}], "reasoning_effort": "high"}
        )
    assert "Reasoning: high" in template.decode(histories[0].tokens.tolist())


@pytest.fixture(scope="module")
def long_engine(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny.write_config(tmp_path_factory.mktemp("long"), vocab_size=4096, max_position_embeddings=65536, **shape)
    return akv.Engine(folder, load_format="dummy", max_total_tokens=131072, max_running_requests=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [None, CachePolicy(selector=KeepResults(2), reposition=EachResult())], ids=["plain", "policy"]
)
@pytest.mark.parametrize("name", published.TEMPLATES)
def test_each_turn_of_a_trajectory_reuses_all_that_its_template_leaves_unchanged(long_engine, tmp_path, name, policy):
    trajectories = list(map(published.trajectory, published.TRAJECTORIES))
    texts = [json.dumps(trajectory).replace("\\n", "\n") for trajectory in trajectories]
    template = akv.ChatTemplate(published.write_tokenizer(tmp_path, name, texts=texts, vocab=4000))
    service, totals = akv.Service(long_engine, template, cache_policy=policy), np.zeros(3, int)
    for messages, tools in trajectories:
        long_engine.flush()
        before, written = [], 0
        for count in (
            index for index, message in enumerate([*messages, {"role": "assistant"}]) if message["role"] == "assistant"
        ):
            usage = service.chat({"messages": messages[:count], "tools": tools, "max_tokens": 1})["usage"]
            prompt = template.prompt(messages[:count], tools=tools, preserve_thinking_history=bool(policy))
            unchanged = shared_length(before, prompt.ids)
            assert computed(usage) == len(prompt.ids) - unchanged
            # With reasoning preserved, no template rewrites anything but the last generation prompt.
            assert not policy or unchanged >= written
            before, written = prompt.ids, prompt.spans[-1].stop
            totals += 1, len(prompt.ids), computed(usage)
    long_engine.check()
    print(f"{name}: {totals[0]} turns of {totals[1]:,} prompt tokens computed {totals[2]:,}")
