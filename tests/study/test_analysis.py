import json
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import akvjax as akv
from akvjax import agent
from akvjax.agent import CachePolicy, KeepReads, KeepResults, KeepTokens, KeepTurns, PositionAbove, Summarise, Trim
from akvjax.agent.conversation import Conversation
from akvjax.agent.endpoint import Endpoint
from akvjax.agent.steps import run
from akvjax.cli import app
from akvjax.study import Trajectory, analyze, sample_trajectories
from akvjax.study.usage import stand_in_summary
from tests import published, scripts, tiny
from tests.study import runs

POLICIES = {
    "full": agent.FullContext(),
    "trim": Trim(2),
    "trim both": Trim(2, "both", every=2),
    "summary": Summarise(300),
    "rolling": CachePolicy(selector=KeepResults(2), reposition=PositionAbove(250)),
    "always repos": CachePolicy(selector=KeepTurns(1, "both"), reposition=agent.EachResult()),
    "tokens": CachePolicy(agent.TokensAbove(200), KeepTokens(150, "both")),
    "reads": CachePolicy(agent.EveryTurns(), KeepReads(60, 200, repeats=True), PositionAbove(0)),
}
SUMMARY = 6


def reply_text(message):
    """As the plain convention writes it."""
    return "\n".join([message["content"], *(scripts.call("f") for _ in message.get("tool_calls", ()))])


def served(service, messages, policy, own_replies):
    """Each request's counts, from a real engine that an agent's own code asks."""
    service.engine.flush()
    conversation, turn, rows = Conversation(Endpoint(service, None), policy, None), 0, []
    chat = service.chat

    def recording(body):
        summarising = body["messages"][-1]["content"] == Summarise().instruction
        reply = stand_in_summary(turn, SUMMARY) if summarising else reply_text(messages[index])
        with scripts.saying(service.engine, service.template, [reply]):
            response = chat(body | {"max_tokens": 200 if summarising or own_replies else 1})
        usage, cache = response["usage"], response["cache"]
        made = (
            usage["completion_tokens"] if summarising or own_replies else len(service.template.tokenizer.encode(reply))
        )
        rows.append([usage["prompt_tokens"], *usage["prompt_tokens_details"].values(), made, cache["active_tokens"]])
        rows[-1].append(cache["next_position"])
        return response | {"usage": usage | {"total_tokens": usage["prompt_tokens"] + made}}

    service.chat = recording
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            conversation.transcript.messages, turn = messages[:index], turn + 1
            run(conversation.ask({"model": "tiny"}))
    return rows


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("own_replies", [False, True])
def test_the_counts_are_the_servers(engine, template, name, own_replies):
    messages = runs.untidy(seed=list(POLICIES).index(name) + own_replies, turns=6)
    options = {"cached_replies": own_replies, "summary_tokens": SUMMARY}
    (got,) = analyze(template, [messages], {name: POLICIES[name]}, **options).requests[name]
    columns = got.prompt, got.cached, got.repos, got.drop_skipped, got.completion, got.active, got.next_position
    assert np.transpose(columns).tolist() == served(
        akv.Service(engine, template), messages, POLICIES[name], own_replies
    )
    assert name != "summary" or len(got.turn) > got.turn[-1]
    assert name != "always repos" or (got.repos.any() and got.drop_skipped.any())


@pytest.mark.parametrize("seed", range(6))
def test_positions_needed_are_those_of_each_requests_history(template, seed):
    messages, policy = runs.untidy(seed, turns=12), POLICIES["rolling"]
    (got,) = analyze(template, [messages], {"it": policy}).requests["it"]
    for reply, peak, made in zip(Trajectory(messages).replies, got.peak_position, got.completion, strict=True):
        history = template.history(
            messages[:reply], policy.operations(messages[:reply], template.spans(messages[:reply]))
        )
        assert peak == history.append([5] * made).peak_position


@pytest.mark.parametrize("name", published.TEMPLATES)
def test_published_templates_give_what_rendering_each_request_would(tmp_path, name):
    template = akv.ChatTemplate(published.write_tokenizer(tmp_path, name))
    for source in "miniswe-scikit-learn-14141", "tau-airline-task17-trial3":
        messages, tools = published.trajectory(source)
        policies = {"full": agent.FullContext(), "trim": Trim(1), "both": Trim(2, "both")}
        analysis = analyze(template, Trajectory(messages, tools), policies)
        for way, policy in policies.items():
            (got,), earlier = analysis.requests[way], [[]]
            for number, reply in enumerate(Trajectory(messages).replies):
                ids = template.prompt(policy.apply(messages[:reply]), tools=tools, preserve_thinking_history=True).ids
                shared = max(np.append(ids[: len(old)] != old[: len(ids)], True).argmax() for old in earlier)
                assert (got.prompt[number], got.cached[number]) == (len(ids), min(shared, len(ids) - 1))
                earlier.append(ids)


def test_a_template_that_rewrites_earlier_messages_is_refused(tmp_path):
    source = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{% if loop.last %}!{% endif %}")
    with pytest.raises(akv.InputError, match=r"writes the messages before messages\[1\] differently"):
        analyze(akv.ChatTemplate(tiny.write_tokenizer(tmp_path, source)), runs.untidy(0))


def test_a_reply_recorded_as_two_messages_is_written_whole(template):
    user, short, long = (
        {"role": role, "content": text} for role, text in (("user", "?"), ("assistant", "a"), ("assistant", "x" * 200))
    )
    (got,) = analyze(template, [user, short, long, user, short, long], ["full"]).requests["full"]
    assert got.completion[0] == got.completion[1] > 200


def test_trimming_takes_memory_in_proportion_to_the_trajectory(template):
    messages = runs.untidy(0, turns=400)
    size = template.prompt(messages).ids.nbytes
    tracemalloc.start()
    analyze(template, messages, ["trim:2"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * size  # all 400 prompts would take 200 times


def test_without_tool_calls_the_users_messages_are_the_results(template):
    analysis = analyze(template, runs.plain(0), ["full", "rolling_drop:1", "trim:1"])
    assert analysis.totals("rolling_drop:1")["drop_skipped_tokens"] > 0
    assert analysis.totals("trim:1")["computed_tokens"] > analysis.totals("full")["computed_tokens"]
    assert '"roles": ["user"]' in repr(analysis)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": ["drop_context"]}, "needs a model to call it"),
        ({"policies": ["rolling"]}, "There is no policy 'rolling'"),
        ({"policies": ["trim:0"]}, "keep is 0"),
        ({"policies": [CachePolicy()]}, "Give each policy a name"),
        ({"policies": [CachePolicy().to_json()]}, "Give each policy a name"),
        ({"prices": "1,2"}, "There are no prices"),
        ({"position_limit": 0}, "position_limit is 0"),
    ],
)
def test_bad_options_are_refused(template, options, message):
    with pytest.raises(akv.InputError, match=message):
        analyze(template, runs.untidy(0), **options)


def test_the_command_gives_a_table_a_plot_and_json_and_names_what_it_cannot_read(folder, tmp_path):
    lines = [json.dumps({"messages": runs.untidy(seed)}) for seed in range(3)]
    (data := tmp_path / "$runs$.jsonl").write_text("\n".join([lines[0], '{"messages": [', *lines[1:]]))
    policy = tmp_path / "<b>.json"
    policy.write_text(json.dumps(POLICIES["reads"].to_json()))
    outputs = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"
    arguments = ["analyze", data, "--tokenizer", folder, "-p", "full", "-p", policy, "--prices", "2,1,0", *outputs]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 1
    assert "$runs$.jsonl, line 2: this is not JSON" in result.stderr
    assert "Tokens in 3 trajectories, with the limit of 1,024 positions" in result.stdout
    numbers = json.loads(outputs[1].read_text())
    full = numbers["totals"]["full"]
    assert full["cost"]["total"] == pytest.approx((2 * full["computed_tokens"] + full["cached_tokens"]) / 1e6)
    assert sum(sum(each["policies"]["full"]["cached"]) for each in numbers["trajectories"]) == full["cached_tokens"]
    assert f"{full['cached_tokens']:,}" in result.stdout
    assert outputs[3].read_bytes().startswith(b"\x89PNG")


def test_the_command_never_writes_json_over_a_trajectory(folder, tmp_path):
    (data := tmp_path / "run.json").write_text(text := json.dumps(runs.untidy(0)))
    result = CliRunner().invoke(app, ["analyze", "--json", str(data), str(data), "--tokenizer", str(folder)])
    assert (result.exit_code, data.read_text()) == (1, text)
    assert "akvjax analyze did not write it" in result.stderr


def test_names_stay_text_in_a_notebook(template):
    analysis = analyze(template, sample_trajectories(1, turns=2), {"<script>$x$": "full"})
    assert "<script>" not in analysis._repr_html_()
    assert "&lt;script&gt;" in analysis._repr_html_()
