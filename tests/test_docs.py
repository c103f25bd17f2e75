"""The Python in the README and the docs runs."""

import re
from pathlib import Path

import pytest

from tests import tiny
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
    names, code = {}, code_of("docs/agents.md").replace("SmolLM2-1.7B", "SmolLM2-135M")
    with servers.in_process(tiny.SMOLLM2, "--max-total-tokens", 4096) as (url, _):
        monkeypatch.chdir(tmp_path)
        exec(code.replace("http://127.0.0.1:30000", url), names)
    assert len(names["resumed"].transcript.usage) > len(names["agent"].transcript.usage) > 0


def test_the_library_page():
    names = {}
    exec(code_of("docs/library.md"), names)
    assert len(set(names["each_dropped_alone"].tolist())) == 20
