"""Many clients for long, in too small a pool: no wrong answer, no 5xx, no leak of pages or memory, no compilation."""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import NamedTuple

import httpx
import numpy as np
import psutil
import pytest
from scipy.special import log_softmax

import akvjax as akv
from akvjax.agent import CachePolicy
from akvjax.serving.planning import token_operations
from tests import tiny
from tests.serving import servers
from tests.serving.servers import connect, metrics, raw_request, wait_until

CLIENTS, POOL, VOCAB = 32, 1024, 128
POLICY = {"type": "rolling_drop", "keep": 2, "reposition_at": 150}
ANSWER = {"type": "json_schema", "json_schema": {"schema": {"enum": ["fox", "dogs", 12345]}}}
EXTRAS = {}, {}, {"n": 3}, {"top_p": 0.8, "top_k": 20}, {"frequency_penalty": 1}, {"response_format": ANSWER}
NOTING_COMPILATIONS = """
import os, jax
from akvjax.cli import main
notes = open(os.environ["NOTES"], "a", buffering=1)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: "compile" in event and print(file=notes))
main()
"""


class Asked(NamedTuple):
    route: str
    body: dict
    history: akv.History
    hangs_up_after: float | None


def turns(draw, template):
    """Conversations without end. Each has its own way to spell operations, and now and then takes a turn back."""

    def say(role, most):
        return {"role": role, "content": " ".join(draw.choices(tiny.TEXT.split()[:-2], k=draw.randint(2, most)))}

    while True:
        messages, salt = [{"role": "system", "content": "the quick brown fox"}, say("user", 12)], draw.choice("ab")
        spelling = draw.choice(["cache_policy", "cache", "drop_message", "tokens", "none"])
        for _ in range(4 if spelling == "none" else 10):
            kept = messages[:-2] if len(messages) > 4 and draw.random() < 0.1 else messages
            messages = [*kept, say("assistant", 3), say("tool", 14)]
            spans = template.spans(messages)
            cache = CachePolicy.from_json(POLICY).operations(messages, spans, 1024) if spelling != "none" else []
            history = template.history(messages, cache)
            drops, moves = {it["after"]: it["drop"] for it in cache}, [it["after"] for it in cache if it["reposition"]]
            chat = {"messages": messages, "logprobs": True}
            fields = {
                "cache_policy": chat | {"cache_policy": POLICY},
                "drop_message": chat | {"drop_message": drops, "reposition": moves},
                "tokens": {"prompt": history.tokens.tolist(), "cache": token_operations(history), "logprobs": 0},
            }.get(spelling, chat | {"cache": cache})
            yield "completions" if spelling == "tokens" else "chat/completions", fields | {"cache_salt": salt}, history


def script(client, template, length):
    draw = random.Random(client)
    for route, fields, history in islice(turns(draw, template), length):
        sampling = {"max_tokens": draw.randint(1, 24), "temperature": draw.choice([0, 1]), "seed": draw.randrange(999)}
        if draw.random() < 0.1:  # outgrows the pages that it was admitted with
            sampling |= {"max_tokens": 150, "ignore_eos": True}
        body = fields | sampling | draw.choice(EXTRAS) | {"stream": draw.random() < 0.5}
        yield Asked(route, body, history, draw.choice([0, 0.01, 0.1, 0.3]) if draw.random() < 0.1 else None)


def choices_of(response):
    """For each choice, its tokens as text, each with its log-probability."""
    chunks = servers.events(response) if "event-stream" in response.headers["content-type"] else [response.json()]
    found = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        logprobs, rows = choice["logprobs"] or {"content": []}, found.setdefault(choice["index"], [])
        if "content" in logprobs:
            rows += [(one["token"], one["logprob"]) for one in logprobs["content"]]
        else:
            rows += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    return list(found.values())


def statuses_of(url):
    statuses = Counter()
    for name, number in metrics(url).items():
        if found := re.fullmatch(r"akvjax_requests_total \S+completions (\d+)", name):
            statuses[found[1]] += int(number)
    return statuses


def error_of(model, ids, asked, rows):
    """How far a choice's log-probabilities are from `replay`'s, and a greedy one's from the likeliest."""
    made, found = [ids[text] for text, _ in rows], np.array([logprob for _, logprob in rows])
    whole = asked.history.append(made)
    logits = np.asarray(akv.replay(model, whole.append([0] * (-len(whole) % 128)))[1])  # few sizes, to compile for few
    expected = log_softmax(logits[len(asked.history) - 1 : len(whole) - 1], axis=1)
    errors = abs(found - expected[np.arange(len(made)), made])
    if not asked.body["temperature"] and not asked.body.keys() & {"frequency_penalty", "response_format"}:
        errors = np.maximum(errors, abs(found - expected.max(1)))
    return errors.max(initial=0)


@pytest.mark.slow
def test_the_soak(tmp_path, pytestconfig):
    total = 10_000 if pytestconfig.getoption("thorough") else 640
    # With no token for part of a character, a token's text names it.
    alphabet = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    folder = tiny.write_tokenizer(tiny.write_config(tmp_path, vocab_size=VOCAB), vocab=VOCAB, alphabet=alphabet)
    template, notes = akv.ChatTemplate(folder), tmp_path / "compilations"
    scripts = [[*script(client, template, len(range(client, total, CLIENTS)))] for client in range(CLIENTS)]
    working_set = round(CLIENTS * np.mean([asked.history.active_tokens for own in scripts for asked in own]))
    answers, sizes, numbers = [], [], count(1)

    def play(own):
        with httpx.Client(base_url=f"{url}/v1", timeout=120) as client:
            for asked in own:
                if asked.hangs_up_after is None:
                    answers.append((asked, client.post(asked.route, json=asked.body)))
                else:
                    with connect(url, raw_request(asked.body, asked.route)):
                        time.sleep(asked.hangs_up_after)
                if next(numbers) % (total // 10) == 0:
                    sizes.append(psutil.Process(process.pid).memory_info().rss)

    options = "--load-format", "dummy", "--dtype", "float32", "--max-total-tokens", POOL, "--chunked-prefill-size", 64
    watched = {"program": ("-c", NOTING_COMPILATIONS), "env": {"NOTES": str(notes)}}
    with servers.in_process(folder, *options, **watched) as (url, process), ThreadPoolExecutor(CLIENTS) as threads:
        compilations, began = len(notes.read_text()), time.monotonic()
        list(threads.map(play, scripts))
        wait_until(lambda: statuses_of(url).total() == total)
        wait_until(lambda: not metrics(url)["akvjax_pool_slots pinned"])
        seen, statuses, seconds = metrics(url), statuses_of(url), time.monotonic() - began
        httpx.post(f"{url}/flush_cache")
        assert metrics(url)["akvjax_pool_slots free"] == POOL <= working_set / 4
    assert statuses.keys() == {"200", "499"} and {response.status_code for _, response in answers} == {200}
    assert len(notes.read_text()) == compilations > 0 and not seen["akvjax_failed_steps_total"]
    assert seen["akvjax_restores_total"] and seen["akvjax_preemptions_total"]

    model = akv.load(folder, "float32", load_format="dummy")
    ids = {template.tokenizer.decode([id], skip_special_tokens=False): id for id in range(VOCAB)}
    errors = [error_of(model, ids, asked, rows) for asked, response in answers for rows in choices_of(response)]
    growth = max(sizes) / sizes[0] - 1
    print(f"{dict(statuses)} in {seconds:.0f} s, for a working set of {working_set} tokens")
    print(f"{len(errors)} choices, off by {max(errors):.1e}; memory grew {growth:.1%} from {sizes[0] / 1e6:.0f} MB")
    print({name: int(n) for name, n in seen.items() if re.search("tokens_total|evicted|restores|preempt", name)})
    assert len(errors) > len(answers) and max(errors) < 1e-4 and growth < 0.05
