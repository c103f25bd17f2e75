"""No order of requests, cancellations, evictions and preemptions gives a wrong answer, and a fault would be found."""

import logging
from collections import Counter
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

import akvjax as akv
from akvjax.attention.plan import SHIFT
from akvjax.cache.history import Drop, Repos
from akvjax.serving import sequence, trie
from tests.serving.machine import Machine

SETTINGS = settings(
    max_examples=10,
    stateful_step_count=60,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(scope="module")
def small_engine(model):
    return akv.Engine(model, max_total_tokens=192, max_running_requests=4, chunked_prefill_size=32)


@pytest.fixture
def drive(model, small_engine, caplog):
    """Runs seed after seed until so many steps have passed. Gives what the machine met."""
    caplog.set_level(logging.CRITICAL, "akvjax.serving.engine")

    def run(steps):
        seen, seeds = Counter(), count()
        while seen["steps"] < steps:
            run_state_machine_as_test(seed(next(seeds))(lambda: Machine(model, small_engine, seen)), settings=SETTINGS)
        return seen

    return run


def test_each_answer_is_the_functional_librarys(drive, pytestconfig):
    seen = drive(100_000 if pytestconfig.getoption("thorough") else 1_000)
    print(dict(seen))
    met = "answers warm moved cancelled restores preemptions dropped earlier_turn idle".split()
    assert all(seen[name] >= 5 for name in [*met, "shared steps"]), seen


def leave_out_of_the_key(kind):
    def plant(patch):
        def without(history):
            return {at: tuple(one for one in fired if not isinstance(one, kind)) for at, fired in real(history).items()}

        real = trie.operations_by_index
        patch.setattr(trie, "operations_by_index", without)

    return plant


def ignore_the_salt(patch):
    real = trie.enter
    patch.setattr(trie, "enter", lambda root, history, salt: real(root, history))


def shift_by_one_too_many(patch):
    def shifted(*arguments):
        slices = real(*arguments)
        slices[:, SHIFT] += slices[:, SHIFT] > 0
        return slices

    real = sequence.slices_seen_by
    patch.setattr(sequence, "slices_seen_by", shifted)


def free_a_token_early(patch):
    def early(self):
        self.pages.update({page: until - 1 for page, until in self.pages.items()})
        real(self)
        self.pages.update({page: until + 1 for page, until in self.pages.items()})

    real = sequence.Sequence.release_dropped
    patch.setattr(sequence.Sequence, "release_dropped", early)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        pytest.param(leave_out_of_the_key(Drop), "Not equal to tolerance", id="a drop left out of the key"),
        pytest.param(leave_out_of_the_key(Repos), "Not equal to tolerance", id="a repos left out of the key"),
        pytest.param(ignore_the_salt, "another salt", id="the salt left out of the key"),
        pytest.param(shift_by_one_too_many, "Not equal to tolerance", id="a wrong shift"),
        pytest.param(free_a_token_early, "in use", id="an early free"),
    ],
)
def test_a_planted_fault_is_caught(drive, monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        drive(20_000)
