"""The real SmolLM2-135M-Instruct, over HTTP."""

import json
import random
import re
import subprocess
import sys

import httpx
import psutil
import pytest

import akvjax as akv
from tests import tiny
from tests.serving import servers

pytestmark = pytest.mark.slow

POOL = 6144
WEIGHT_BYTES, SLOT_BYTES = 135e6 * 2, 30 * 2 * 3 * 64 * 2


@pytest.fixture(scope="module")
def template():
    return akv.ChatTemplate(tiny.SMOLLM2)


def ask(url, body):
    return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600).raise_for_status().json()


def computed(answer):
    return answer["usage"]["prompt_tokens"] - sum(answer["usage"]["prompt_tokens_details"].values())


def worst_error(answer, texts, logprobs, margins, tolerance):
    """The largest error in a log-probability. The paths may part only at a near tie."""
    entries, errors = answer["choices"][0]["logprobs"]["content"], []
    for entry, text, logprob, margin in zip(entries, texts, logprobs, margins, strict=False):
        if entry["token"] != text:
            assert margin < 2 * tolerance
            return max(errors, default=0)
        errors.append(abs(entry["logprob"] - logprob))
    assert len(entries) == len(texts)
    return max(errors)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("auto", 3e-2)])
def test_conformance_cold_and_warm(template, dtype, tolerance):
    cases, errors = json.loads(tiny.shared("conformance/smollm2-135m.json")), []
    engine = akv.Engine(tiny.SMOLLM2, dtype=dtype, max_total_tokens=2 * POOL)

    def check(case):
        answer, expected = ask(url, case["request"]), case["expected"]
        assert answer["usage"]["prompt_tokens"] == expected["prompt_tokens"]
        state = {name: expected[name] for name in ("active_tokens", "next_position")}
        assert answer["cache"] == {"ops": case["request"]["cache"], **state}
        texts = [template.decode([token]) for token in expected["token_ids"]]
        errors.append(worst_error(answer, texts, expected["logprobs"], expected["margins"], tolerance))
        assert errors[-1] < tolerance, case["name"]
        if min(expected["margins"]) > 2 * tolerance:
            assert answer["choices"][0]["message"]["content"] == expected["content"]
        return computed(answer)

    with servers.in_thread(engine, template) as url:
        for case in cases:
            assert template.spans(case["request"]["messages"]) == [
                range(*span) for span in case["expected"]["message_spans"]
            ]
            engine.flush()
            assert (check(case), check(case)) == (case["expected"]["prompt_tokens"], 1)
        for case in cases:  # each on what the others left
            check(case)
    print(f"largest error with dtype {dtype}: {max(errors):.1e}")


def test_a_rolling_drop_passes_the_position_limit_and_the_pool_in_bounded_memory(template):
    draw, words = random.Random(0), "ship port cargo tide crane berth storm pilot grain timber north late".split()
    messages = [{"role": "system", "content": "You are an agent."}, {"role": "user", "content": "Read the logs."}]
    body = {"messages": messages, "cache": [], "temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    with servers.in_process(tiny.SMOLLM2, "--max-total-tokens", POOL) as (url, process):
        length = 0
        while length < 9000:
            log = " ".join(draw.choices(words, k=draw.randint(120, 220)))
            messages += [
                {"role": "assistant", "content": f"Reading log {len(messages)}."},
                {"role": "tool", "content": log},
            ]
            if (old := len(messages) - 25) >= 3:
                body["cache"].append({"after": len(messages) - 1, "drop": [old], "reposition": True})
            warm = ask(url, body)
            assert computed(warm) <= warm["usage"]["prompt_tokens"] - length
            length = warm["usage"]["prompt_tokens"]
        resident = psutil.Process(process.pid).memory_info().rss
        assert resident < WEIGHT_BYTES + POOL * SLOT_BYTES + 1.5e9
    with servers.in_process(tiny.SMOLLM2, "--max-total-tokens", POOL) as (url, _):
        cold = ask(url, body)
    assert computed(cold) == length
    entries = warm["choices"][0]["logprobs"]["content"]
    margins = [entry["logprob"] - entry["top_logprobs"][1]["logprob"] for entry in entries]
    error = worst_error(cold, [e["token"] for e in entries], [e["logprob"] for e in entries], margins, 3e-2)
    assert error < 3e-2
    print(f"{length} tokens; cold against warm: {error:.1e}; resident: {resident / 1e9:.2f} GB")


def test_the_demo_shows_trimming_recomputing_and_rolling_drop_not():
    output = subprocess.check_output([sys.executable, "-m", "akvjax", "demo"], text=True)
    rows = re.findall(r"(?:context|text|drop) +│ +([\d,]+) │ +([\d,]+) │", output)
    full, trimmed, rolling = ([int(number.replace(",", "")) for number in row] for row in rows)
    assert rolling[0] <= 1.01 * full[0] < trimmed[0] / 2
    assert rolling[1] < 0.6 * full[1]
