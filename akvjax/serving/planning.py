"""A chat request's messages and cache fields, in any spelling, as a prompt and the operations on it."""

from dataclasses import dataclass

import numpy as np

from akvjax.agent.context import Measure, NotMeasuredError
from akvjax.agent.policy import CachePolicy
from akvjax.cache.history import Drop, History
from akvjax.chat.dialect import ALL_REASONING
from akvjax.chat.messages import Json, read_messages, read_tools
from akvjax.chat.operations import FIELDS, MessageOperation, read_operations, spelling
from akvjax.chat.prompt import Prompt
from akvjax.chat.rewrites import PRESERVE
from akvjax.chat.rules import Rule, read_rule
from akvjax.chat.template import ChatTemplate
from akvjax.serving.limits import history_within
from akvjax.serving.schema import ChatRequest


@dataclass(frozen=True)
class ChatPlan:
    prompt: Prompt
    operations: list[MessageOperation]
    history: History
    names_cache_field: bool

    def messages(self) -> list[Json]:
        """Each message's span, how much of it is active at the end of the prompt, and what the template left out."""
        active, prompt = np.ones(len(self.history), bool), self.prompt
        for span in self.history.dropped:
            active[span.start : span.stop] = False
        return [
            {
                "role": message["role"],
                "span": [span.start, span.stop],
                "active_tokens": int(active[span.start : span.stop].sum()),
                "omitted": omitted,
            }
            for message, span, omitted in zip(prompt.messages, prompt.spans, prompt.omitted(), strict=True)
        ]


def plan_chat(
    body: ChatRequest, template: ChatTemplate, default: CachePolicy | None, position_limit: int, salt: str = ""
) -> ChatPlan:
    """`default` is the policy for a request that names no cache field."""
    fields = {name: getattr(body, name) for name in FIELDS}
    used, messages, tools = spelling(fields), read_messages(body.messages), read_tools(body.tools)
    policy = CachePolicy.from_json(body.cache_policy) if used == "cache_policy" else None if used else default
    rule = read_rule(body.drop_rule, messages, template.opens_thinking) if used == "drop_rule" else Rule(messages)
    variables = template.variables(body.chat_template_kwargs, body.reasoning_effort)
    if policy or rule.keeps_reasoning:
        variables |= {PRESERVE: True, ALL_REASONING: rule.keeps_reasoning}
    if policy:
        prompt = template.render(*policy.prepare(messages, tools), variables, salt)
        try:
            operations = policy.decide(messages, None)
        except NotMeasuredError:  # only now must the template let messages be told apart
            operations = policy.decide(messages, Measure(prompt.spans, position_limit))
    else:
        prompt = template.render(rule.messages, tools, variables, salt)
        operations = [] if rule.abandoned else read_operations(fields, len(rule.messages), rule.operations(prompt))
    return ChatPlan(prompt, operations, history_within(prompt.ids, prompt.edits(operations)), used is not None)


def echo(operations: list, history: History) -> Json:
    """The `cache` object of a response."""
    return {"ops": operations, "active_tokens": history.active_tokens, "next_position": history.next_position}


def token_operations(history: History) -> list[Json]:
    """A history's operations as the `cache` field of a text completion."""
    entries: dict[int, Json] = {}
    for operation in history.operations:
        entry = entries.setdefault(operation.at, {"after": operation.at - 1, "drop": [], "reposition": False})
        entry |= {"drop": list(map(list, operation.spans))} if isinstance(operation, Drop) else {"reposition": True}
    return list(entries.values())
