import os
import random
import secrets
from contextlib import contextmanager

import jax
import pytest

import akvjax as akv
from tests import tiny

# The interpreted Hopper kernel's warpgroups can each block one of XLA's CPU threads, so fewer than four
# can deadlock. XLA reads this when its back end starts, which is after the tests are collected.
os.environ.setdefault("PJRT_NPROC", str(max(4, os.cpu_count() or 1)))
jax.config.update("jax_num_cpu_devices", 8)  # for tensor parallelism


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the state machine and the soak at full length")


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """Seeds and salts still differ, but alike in every run. Otherwise one now and then draws a stop token, or a hit."""
    draws = random.Random(0)
    monkeypatch.setattr(secrets, "randbits", draws.getrandbits)
    monkeypatch.setattr(secrets, "randbelow", draws.randrange)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_tokenizer(tiny.write_config(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def model(folder):
    return akv.load(folder, "float32", load_format="dummy")


@pytest.fixture(scope="session")
def template(folder):
    return akv.ChatTemplate(folder)


@pytest.fixture(scope="session")
def roomy_engine(model):
    return akv.Engine(model, max_total_tokens=4096, max_running_requests=8, chunked_prefill_size=128)


@pytest.fixture
def engine(roomy_engine):
    yield from tiny.lend(roomy_engine)


@pytest.fixture
def compilations():
    """A context that lists what XLA compiles within it."""

    @contextmanager
    def record():
        def note(event, _, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                seen.append(details)

        seen = []
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(note)

    return record
