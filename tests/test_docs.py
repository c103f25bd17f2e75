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


def test_the_library_page():
    names = {}
    exec(code_of("docs/library.md"), names)
    assert len(set(names["each_dropped_alone"].tolist())) == 20
