"""The Python in the README and the docs runs."""

import re
from pathlib import Path

import pytest

import akvjax as akv
from tests import scripts, tiny
from tests.serving import servers

pytestmark = pytest.mark.slow


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def test_the_readme(capsys):
    with servers.in_process(tiny.SMOLLM2) as (url, _):
        exec(code_of("README.md").replace("http://127.0.0.1:30000", url), {})
    assert "'ops': [{'after': 3, 'drop': [1], 'reposition': True}]" in capsys.readouterr().out


def test_the_agents_page(tmp_path, monkeypatch):
    """With the smallest model in place of the page's, and what that one says as a script."""
    engine, names = akv.Engine(tiny.SMOLLM2, max_total_tokens=4096), {}
    code = code_of("docs/agents.md").replace("SmolLM2-1.7B", "SmolLM2-135M")
    replies = [text for city in ("Oslo", "Lima") for text in (scripts.call("get_weather", city=city), "Sunny.")]
    with (
        servers.in_process(tiny.SMOLLM2, "--max-total-tokens", 4096) as (url, _),
        scripts.saying(engine, akv.ChatTemplate(tiny.SMOLLM2), replies),
    ):
        monkeypatch.setattr(akv, "Engine", lambda *_, **__: engine)
        monkeypatch.chdir(tmp_path)
        exec(code.replace("http://127.0.0.1:30000", url), names)
    results = [message["content"] for message in names["resumed"].transcript.messages if message["role"] == "tool"]
    assert results == [f"It is sunny in {city}, at 14 degrees." for city in ("Oslo", "Lima")]


def test_the_analysis_page():
    exec(code_of("docs/analyze.md"), names := {})
    assert names["analysis"].totals("mine")["drop_skipped_tokens"] > 0


def test_the_eval_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of("docs/eval.md"), {})


def test_the_study_page():
    exec(code_of("docs/study.md"), names := {})
    assert names["learned"].outcomes["learned"].kl <= names["learned"].outcomes["rule"].kl
    assert names["effect"].dropped.mean() > 0


def test_the_library_page():
    names = {}
    exec(code_of("docs/library.md"), names)
    assert len(set(names["each_dropped_alone"].tolist())) == 20


def test_the_bench_page():
    exec(code_of("docs/bench.md"), names := {})
    assert names["figures"]["runs"][0]["output_tokens"] == 2 * 5 * 8
