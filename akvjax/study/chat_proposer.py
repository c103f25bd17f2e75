"""`ChatProposer`: a chat model proposes the policies."""

import json
from typing import Any

from akvjax.agent import steps
from akvjax.agent.endpoint import Endpoint, as_json
from akvjax.chat.messages import Json
from akvjax.study.progress import Progress


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _part(name: str, **properties: Json) -> Json:
    return _object(type={"type": "string", "enum": [name]}, **properties)


def _number(least: int, most: int) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


_TURNS, _TOKENS = _number(1, 99), _number(0, 999_999)
_OPTIONAL = {"anyOf": [_TOKENS, {"type": "null"}]}
_TARGET = {"type": "string", "enum": ["results", "assistant", "both"]}
SCHEMA = _part(
    "custom",
    trigger={
        "anyOf": [_part("each_result"), _part("every_turns", turns=_TURNS), _part("tokens_above", tokens=_TOKENS)]
    },
    selector={
        "anyOf": [
            _part("keep_reads", results=_OPTIONAL, assistant=_OPTIONAL, keep=_TURNS, repeats={"type": "boolean"}),
            _part("keep_results", keep=_TURNS),
            _part("keep_turns", keep=_TURNS, target=_TARGET),
            _part("keep_tokens", tokens=_TOKENS, target=_TARGET),
        ]
    },
    reposition={"anyOf": [_part("position_above", position=_OPTIONAL), _part("never")]},
)
_BRIEF = """You design cache policies for an agent. A policy drops old messages, so that later requests read less.
When its trigger holds, it drops what its selector gives. When its reposition rule holds, it closes the gaps.
Selectors:
- keep_reads: drops a tool result, or an assistant's message, once its tokens times its age in turns pass `results` or \
`assistant` (null: never), or with `repeats` once it comes again. The latest `keep` turns stay.
- keep_results: keeps the latest `keep` tool results.
- keep_turns: keeps the `target` messages of the latest `keep` turns.
- keep_tokens: drops the oldest `target` messages until at most `tokens` are left.
Reply with one new policy, as JSON that follows this schema: """


class ChatProposer:
    """Shows a chat model the scores so far, and takes its reply as the next policy.

    `client` is an `OpenAI` or an `akvjax.Service`. `options` go into every request.
    """

    def __init__(self, client: Any, model: str = "default", *, seed: int = 0, **options: Any) -> None:
        form = {"type": "json_schema", "json_schema": {"name": "cache_policy", "strict": True, "schema": SCHEMA}}
        self._endpoint, self._model, self._seed = Endpoint(client, None), model, seed
        self._options = {"response_format": form} | options

    def __call__(self, progress: Progress) -> str:
        baseline, measure = progress.baseline, progress.judge.measure
        lines = [
            f"{json.dumps(policy.to_json())}: cost {score.cost / (baseline.cost or 1):.3f}, {measure} {score.loss:.4f}"
            if policy and score
            else f"Refused: {refusal}"
            for policy, score, refusal in progress.trials
        ]
        goal = f"Propose a new policy with the lowest cost whose {measure} is at most {baseline.loss:.4f}."
        messages = [
            {"role": "system", "content": _BRIEF + json.dumps(SCHEMA, separators=(",", ":"))},
            {"role": "user", "content": "\n".join(["Tried so far:", *lines, goal])},
        ]
        options = {"seed": self._seed + len(progress.trials)} | self._options
        response = steps.run(self._endpoint.chat({"model": self._model, "messages": messages, "extra_body": options}))
        reply = as_json(response)["choices"][0]["message"].get("content") or ""
        return reply[reply.find("{") : reply.rfind("}") + 1] or reply  # a server may ignore the response format
