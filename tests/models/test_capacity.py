"""The memory that a model may take on a CPU."""

from types import SimpleNamespace

import psutil
import pytest

from akvjax.models import capacity

STAT = "anon 100\nfile 260\nshmem 60\nactive_file 50\ninactive_file 150\n"


@pytest.mark.parametrize(
    ("limit", "total", "free"),
    [(None, 8000, 4000), ("max", 8000, 4000), (1000, 1000, 800), (6000, 6000, 4000), (9000, 8000, 4000), (100, 100, 0)],
)
def test_a_containers_limit_counts_and_its_page_cache_is_free(tmp_path, monkeypatch, limit, total, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8000, available=4000))
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    if limit is not None:
        for name, text in {"max": f"{limit}\n", "current": "400\n", "stat": STAT}.items():
            (tmp_path / f"memory.{name}").write_text(text)
    assert capacity.memory(devices=2) == (total // 2, free // 2, True)
