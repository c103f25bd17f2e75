"""The Python in the README and the docs runs."""

import re
from functools import cache
from pathlib import Path

import pytest

import akvjax as akv
from tests import scripts, tiny
from tests.serving import servers

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RUN_ELSEWHERE = {"docs/clients.md": "tests/test_clients.py", "docs/serving.md": "tests/serving/test_manual.py"}


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.fixture(scope="module")
def url():
    with servers.in_process(tiny.SMOLLM2, "--max-total-tokens", 4096) as (url, _):
        yield url


@pytest.fixture(scope="module")
def engines():
    build = cache(akv.Engine)
    yield build
    build.cache_clear()


@pytest.fixture
def shared_engines(engines, monkeypatch):
    """Pages that ask for the same engine get the same one, emptied, so that it is compiled once."""

    def lend(*arguments, **options):
        engine = engines(*arguments, **options)
        engine.flush()
        return engine

    monkeypatch.setattr(akv, "Engine", lend)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_with_python_is_run_by_a_test(page):
    fences = re.findall(r"^.*(?:```|~~~) *(?:py|ipy).*$", (ROOT / page).read_text(), re.MULTILINE | re.IGNORECASE)
    assert set(fences) <= {"```python"}, "a block that is opened in any other way would not be run"
    if page in RUN_ELSEWHERE:
        assert Path(page).name in (ROOT / RUN_ELSEWHERE[page]).read_text()
    else:
        assert bool(fences) == (f'code_of("{page}")' in Path(__file__).read_text())


@pytest.mark.slow
def test_the_readme(url, capsys):
    exec(code_of("README.md").replace("http://127.0.0.1:30000", url), {})
    assert "'ops': [{'after': 3, 'drop': [1], 'reposition': True}]" in capsys.readouterr().out


@pytest.mark.slow
def test_the_agents_page(url, shared_engines, tmp_path, monkeypatch):
    """With the smallest model in place of the page's, and what that one says as a script."""
    code = code_of("docs/agents.md").replace("SmolLM2-1.7B", "SmolLM2-135M")
    replies = [text for city in ("Oslo", "Lima") for text in (scripts.call("get_weather", city=city), "Sunny.")]
    monkeypatch.chdir(tmp_path)
    with scripts.saying(akv.Engine(tiny.SMOLLM2, max_total_tokens=4096), akv.ChatTemplate(tiny.SMOLLM2), replies):
        exec(code.replace("http://127.0.0.1:30000", url), names := {})
    results = [message["content"] for message in names["resumed"].transcript.messages if message["role"] == "tool"]
    assert results == [f"It is sunny in {city}, at 14 degrees." for city in ("Oslo", "Lima")]


@pytest.mark.slow
def test_the_concepts_page(shared_engines):
    exec(code_of("docs/concepts.md"), names := {})
    assert names["cold"].token_ids == names["warm"].token_ids


@pytest.mark.slow
def test_the_policies_page():
    exec(code_of("docs/policies.md"), names := {})
    # The page's policy also promises to drop a long result, once it is three turns old.
    messages, turn = names["messages"][:1], names["messages"][3:]
    messages += [turn[0], turn[1] | {"content": "word " * 600}, *turn * 3]
    operations = names["mine"].operations(messages, names["template"].spans(messages), position_limit=8192)
    assert operations == [{"after": 8, "drop": [2], "reposition": False}]


def test_the_moving_page(engine, template):
    """The policy gives the operations that the paper's spelling does."""
    exec(code_of("docs/moving.md"), names := {})
    service, body = akv.Service(engine, template), {"messages": names["messages"]}
    derived = service.plan(body | {"cache_policy": names["policy"].to_json()})
    assert derived == service.plan(body | {"drop_message": {"4": [2]}, "reposition": [4]})


@pytest.mark.slow
def test_the_analysis_page():
    exec(code_of("docs/analyze.md"), names := {})
    assert names["analysis"].totals("mine")["drop_skipped_tokens"] > 0


@pytest.mark.slow
def test_the_eval_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of("docs/eval.md"), {})


@pytest.mark.slow
def test_the_study_page():
    exec(code_of("docs/study.md"), names := {})
    assert names["learned"].outcomes["learned"].kl <= names["learned"].outcomes["rule"].kl
    assert names["effect"].dropped.mean() > 0


@pytest.mark.slow
def test_the_library_page(shared_engines):
    names = {}
    exec(code_of("docs/library.md"), names)
    assert len(set(names["each_dropped_alone"].tolist())) == 20


@pytest.mark.slow
def test_the_bench_page():
    exec(code_of("docs/bench.md"), names := {})
    assert names["figures"]["runs"][0]["output_tokens"] == 2 * 5 * 8
