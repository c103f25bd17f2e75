"""The two accelerator benchmarks: their commands at toy sizes, and their harness."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from akvjax.attention import reference
from akvjax.bench.modes import MODES
from benchmarks import accelerator, attention, cases, harness, replay, timing
from benchmarks.harness import Group, Skip
from benchmarks.report import Report

WEB_PACKAGES = "fastapi", "pydantic", "uvicorn", "llguidance", "openai"


def command(name, folder, *arguments, **environment):
    """Its exit status, what it printed and its JSON. No process of its may even try to import a web package."""
    for package in WEB_PACKAGES:
        (folder / f"{package}.py").write_text(f"open({str(folder / package)!r}, 'w')\nraise ImportError")
    script = Path(__file__).parents[1] / "benchmarks" / f"{name}.py"
    environment = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"} | environment
    run = subprocess.run([sys.executable, script, *arguments], cwd=folder, env=environment, stdout=subprocess.PIPE)
    assert not [package for package in WEB_PACKAGES if (folder / package).exists()]
    return run.returncode, run.stdout.decode(), json.loads((folder / f"{name}.json").read_text())


@pytest.mark.slow
def test_the_tiny_accelerator_benchmark(tmp_path):
    status, printed, report = command("accelerator", tmp_path, "--tiny")
    rows, targets = report["rows"], report["targets"]
    assert status == 0, printed
    absent = {"torch": "torch", "flex_attention": "torch", "paged": "jax.experimental.pallas.ops.gpu.paged_attention"}
    excused = ["A800", *(word for word, module in absent.items() if not find_spec(module))]
    for name, figures in rows.items():
        assert ("skipped" in figures) == any(word in name for word in excused), name
    assert 0 < rows["check attention, 8 bits"]["relative error"] < 1e-3
    assert rows["check experts, MXFP4"]["equals the reference"]
    assert rows["restore 96K, a pass for each segment"]["passes"] > 1
    assert targets["prefill 8K, against cuDNN"]["ratio"] == rows["prefill 8K, cuDNN"]["us"] / rows["prefill 8K"]["us"]
    for name, outcome in targets.items():
        assert name in printed
        if "flex_attention" in name and "torch" in excused:
            assert outcome["verdict"] == "not measured"
        else:
            assert outcome["verdict"] is None and outcome["ratio"] > 0


@pytest.mark.slow
def test_the_tiny_replay(tmp_path):
    status, printed, report = command("replay", tmp_path, "--tiny", "--concurrency", "6", "12", "--modes", *MODES)
    assert status == 0, printed
    for concurrency in 6, 12:
        full, trim, summary, drop = (report["rows"][replay.row_name(mode, concurrency)] for mode in MODES)
        assert drop["turns"] == summary["turns"] == trim["turns"] == 37 * concurrency // 6
        # Salts are random, so a task or a reply may begin as another text does: one in 4,096, for a token each.
        assert abs(full["computed_tokens"] - drop["computed_tokens"]) <= 10
        assert drop["computed_tokens"] + 10 < summary["computed_tokens"]
        assert trim["computed_tokens"] > 5 * drop["computed_tokens"]
        assert summary["summaries"] and not drop["summaries"]
        assert 0 < drop["p50_latency"] <= drop["p95_latency"] <= drop["seconds"]
    assert len(report["targets"]) == 3
    assert all(outcome["verdict"] is None and outcome["ratio"] > 0 for outcome in report["targets"].values())


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "reason"), [("absent", "absent"), ("cpu", "give --tiny")])
def test_only_children_meet_a_missing_device(platform, reason, tmp_path):
    status, _, report = command("accelerator", tmp_path, "--only", "^copy", JAX_PLATFORMS=platform)
    assert status == 1 and reason in report["rows"]["start the kernels"]["failed"]
    assert report["rows"]["copy"] == {"skipped": "start the kernels failed"}


def start():
    return None, {}


def pid(_):
    return {"pid": os.getpid()}


def raises(error, *_):
    raise error


def dies(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(_):
    time.sleep(600)


def read_back(path, _):
    """Waits for the parent to write the row before, which came from this process."""
    while f'"pid": {os.getpid()}' not in (text := path.read_text()):
        time.sleep(0.01)
    return {"so far": json.loads(text)["rows"]}


def measure(groups, output, budget=300, only=""):
    status = harness.run(groups, [], lambda _: "", argparse.Namespace(output=output, only=only, budget=budget))
    return status, json.loads(output.read_text())["rows"]


@pytest.mark.slow
def test_a_row_that_raises_dies_or_hangs_loses_no_other(tmp_path):
    output = tmp_path / "rows.json"
    work = {
        "a": pid,
        "absent": partial(raises, Skip("no peer")),
        "b": pid,
        "raises": partial(raises, MemoryError("80")),
    }
    work |= {"c": pid, "dies": dies, "d": pid, "hangs": hangs, "e": pid, "reads": partial(read_back, output)}
    status, rows = measure([Group("start", start, work, row_limit=3)], output)
    assert status == 1 and rows["absent"] == {"skipped": "no peer"}
    assert rows["raises"]["failed"] == "MemoryError: 80"
    assert "status -9" in rows["dies"]["failed"] and "within 3 s" in rows["hangs"]["failed"]
    a, b, *others = (rows[name]["pid"] for name in "abcde")
    assert a == b and len({os.getpid(), a, *others}) == 5
    with pytest.raises(ProcessLookupError):
        os.kill(rows["d"]["pid"], 0)
    assert rows["reads"]["so far"] == rows | {"reads": {"skipped": "the run ended before it"}}


@pytest.mark.slow
def test_rows_past_the_budget_are_recorded_as_skipped(tmp_path):
    groups = [Group("first", start, {"hangs": hangs, "a": pid}), Group("second", start, {"b": pid})]
    begun = time.monotonic()
    status, rows = measure(groups, tmp_path / "rows.json", budget=5)
    assert status == 0 and time.monotonic() - begun < 15
    assert [rows[name] for name in ("hangs", "a", "second", "b")] == [{"skipped": "the time budget ran out"}] * 4


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("z", "which are:\na")])
def test_a_pattern_that_selects_nothing_is_refused(pattern, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        measure([Group("start", start, {"a": pid})], tmp_path / "rows.json", only=pattern)


def outcomes(path, targets, unlike, rows):
    report = Report(path, {}, rows, targets, unlike)
    for name, figures in rows.items():
        report.record(name, figures)
    return list(json.loads(path.read_text())["targets"].values())


def test_verdicts_are_on_whole_calls_of_a_sound_kernel_on_an_h100(tmp_path):
    judge = partial(outcomes, tmp_path / "rows.json", accelerator.TARGETS, partial(accelerator.unlike, False))
    rows = {
        "start": {"device": "NVIDIA H100 80GB HBM3"},
        "copy": {"TB/s": 3.0},
        "decode 8K": {"TB/s": 2.4, "kernel us": 1, "kernel TB/s": 2.7},
        "decode 32K": {"TB/s": 2.7},
        "decode 128K": {"failed": "it hung"},
        "restore 96K": {"us": 100},
        "restore 96K, flex_attention": {"skipped": "no torch"},
        "restore 96K, a pass for each segment": {"us": 190},
        "prefill 8K": {"us": 110},
        "prefill 8K, cuDNN": {"us": 100},
        "decode 4 x 100 shifted runs": {"us": 106},
        "decode 4 x as many fresh tokens": {"us": 100},
        "qwen3-8b, concurrency 4": {"ms a token": 7.0},
    }
    found = judge(rows)
    verdicts = ["missed", "met", "not measured", "not measured", "missed", "met", "missed", "met"]
    assert [outcome["verdict"] for outcome in found] == verdicts
    assert (found[0]["ratio"], found[0]["kernel alone"]) == pytest.approx((0.8, 0.9))
    for change in {"start": {"device": "NVIDIA A800-SXM4-80GB"}}, {"check attention, 8 bits": {"failed": "off by 1"}}:
        assert judge(rows | change)[1] == {"verdict": None, "at least": 0.85, "ratio": pytest.approx(0.9)}


def test_modes_are_compared_at_their_best_of_the_levels_that_both_completed(tmp_path):
    figures = {"drop": [(500, 1), (900, 2), (1000, 4)], "summary": [(600, 5), (800, 6), (700, 9)]}
    figures["trim"] = [(300, 2), (460, 7)]
    rows = {
        replay.row_name(mode, level): {replay.THROUGHPUT: rate, "p95_latency": latency}
        for mode, runs in figures.items()
        for level, (rate, latency) in zip((6, 18, 30), runs, strict=False)
    }
    found = outcomes(tmp_path / "rows.json", replay.targets([6, 18, 30]), lambda _: "", rows)
    assert [outcome["ratio"] for outcome in found] == [900 / 460, 1000 / 800, 6 / 4]
    assert [outcome["verdict"] for outcome in found] == ["missed", "met", "missed"]


@pytest.mark.parametrize(
    ("plane", "line", "kernel", "other"),
    [
        ("/device:GPU:0", "Stream #13(Compute)", "paged_attention_kernel", "loop_fusion"),
        (
            "/device:TPU:0",
            "XLA Ops",
            "%paged_attention.1 = f32[8] custom-call()",
            "%a = f32[8] copy(%paged_attention.1)",
        ),
    ],
)
def test_the_kernel_alone_is_read_from_the_devices_own_line(plane, line, kernel, other, monkeypatch):
    events = "events { metadata_id: 1 duration_ps: 2000000 } events { metadata_id: 2 duration_ps: 7000000 }"
    lines = "".join(f'lines {{ name: "{name}" {events} {events} }}' for name in (line, "Framework Ops"))
    names = "".join(
        f'event_metadata {{ key: {key} value {{ id: {key} name: "{name}" }} }}'
        for key, name in ((1, kernel), (2, other))
    )
    text = "".join(f'planes {{ name: "{name}" {lines} {names} }}' for name in (plane, "/host:CPU"))
    profile = jax.profiler.ProfileData.from_text_proto(text)
    monkeypatch.setattr(jax.profiler, "ProfileData", SimpleNamespace(from_file=lambda _: profile))
    assert timing.kernel_seconds(lambda: None, "paged_attention") == pytest.approx(4e-6)


def test_work_counts_only_what_is_visible():
    history = cases.plain(100).drop(range(10, 50)).repos().append([0] * 3)
    plan, layer = cases.plan_of(list(cases.segments(((history, 3),)))), partial(cases.Layer, 4, 2, 64, "float16")
    assert cases.work_of(layer(), plan) == (63 * 2 * 2 * 64 * 2, (61 + 62 + 63) * 4 * 4 * 64)
    assert cases.work_of(layer(window=62), plan)[1] == (61 + 62 + 62) * 4 * 4 * 64


@pytest.mark.slow
def test_the_check_notices_a_small_fault_in_a_long_decode(monkeypatch):
    def short_sighted(query, key, value, pool, plan, **options):
        return reference.attend(query, key, value, pool, plan, **options | {"window": 7900})

    monkeypatch.setattr(attention, "backend", lambda _: short_sighted)
    with pytest.raises(ArithmeticError, match="off by"):
        attention.check(cases.Layer(4, 2, 64), ((cases.plain(8000), 1),), attention.Bench("reference", tiny=True))
