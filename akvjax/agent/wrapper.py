"""`with_policy`: a policy for a loop that someone else wrote."""

import copy
import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from akvjax.agent import steps
from akvjax.agent.cache_tools import CacheTool
from akvjax.agent.conversation import Conversation, Policy
from akvjax.agent.endpoint import Endpoint, as_json
from akvjax.agent.policy import CachePolicy
from akvjax.agent.steps import Steps
from akvjax.agent.transcript import Transcript
from akvjax.chat.messages import Json, Message, plain, read_messages
from akvjax.errors import InputError

if TYPE_CHECKING:
    from akvjax.chat.template import ChatTemplate

MAX_OWN_TURNS = 8
"""How many replies in a row may call only the cache tool. The next is made to answer in words."""

_ROLLING_DROP = CachePolicy()


def with_policy(
    client: Any,
    policy: Policy = _ROLLING_DROP,
    *,
    transcript: Transcript | None = None,
    template: "ChatTemplate | None" = None,
) -> Any:
    """An `OpenAI` or `AsyncOpenAI` client whose `chat.completions.create` applies `policy` to one conversation.

    Each call must carry the messages of the last one and any more. Its `transcript` is what there is to save. Calls to
    a cache tool are answered here, and the loop never sees them.
    """
    if not hasattr(getattr(client, "chat", None), "completions"):
        raise InputError("Give an OpenAI or AsyncOpenAI client. A Service takes its policy as cache_policy.")
    return _Client(client, Conversation(Endpoint(client, template), policy, transcript))


class _Client:
    def __init__(self, client: Any, conversation: Conversation) -> None:
        self._client, self._conversation, self.transcript = client, conversation, conversation.transcript
        is_async = inspect.iscoroutinefunction(inspect.unwrap(client.chat.completions.create))
        create = self._create_async if is_async else self._create
        self.chat = SimpleNamespace(completions=SimpleNamespace(create=create))

    def __getattr__(self, name: str) -> Any:
        if name in ("with_options", "copy", "with_raw_response", "with_streaming_response", "responses"):
            raise AttributeError(f"{name} would bypass the policy. Use it on the client before with_policy.")
        return getattr(self._client, name)

    def _create(self, *, messages: Any, **request: Any) -> Any:
        return steps.run(self._steps(messages, request))

    async def _create_async(self, *, messages: Any, **request: Any) -> Any:
        return await steps.run_async(self._steps(messages, request))

    def _steps(self, messages: Any, request: Json) -> Steps[Any]:
        has_tool = isinstance(getattr(self._conversation.policy, "selector", None), CacheTool)
        if has_tool and (request.get("stream") or (request.get("n") or 1) > 1):
            raise InputError("A cache tool needs one whole reply at a time. Leave stream and n out.", param="stream")
        before = copy.copy(self.transcript)
        self.transcript.messages = before.messages + self._new(list(map(plain, messages)))
        try:
            for _ in range(MAX_OWN_TURNS):
                response = yield from self._conversation.ask(request)
                if not has_tool or not self._answer_own_calls(response):
                    return response
            return (yield from self._conversation.ask(request | {"tool_choice": "none"}))
        except BaseException:  # the loop may try again with other messages
            vars(self.transcript).update(vars(before))
            raise

    def _new(self, messages: list[Message]) -> list[Message]:
        """Those that the transcript lacks, after checking that the rest are as they were."""
        own = set(self.transcript.own)
        given = [message for index, message in enumerate(self.transcript.messages) if index not in own]
        for index, message in enumerate(given):
            if index >= len(messages) or (
                message != messages[index] and read_messages([message]) != read_messages([messages[index]])
            ):
                raise InputError(
                    f"messages[{index}] is missing or has changed since the last call. Operations go by index, so only "
                    "append messages, and call with_policy again for another conversation.",
                    param=f"messages[{index}]",
                )
        new = copy.deepcopy(messages[len(given) :])
        return [m | {"tool_calls": list(map(plain, m["tool_calls"]))} if m.get("tool_calls") else m for m in new]

    def _answer_own_calls(self, response: Any) -> bool:
        """Move the cache tool's calls from the response to the transcript. Gives whether it had no others."""
        transcript, reply = self.transcript, as_json(response)["choices"][0]["message"]
        calls = reply.get("tool_calls") or []
        own = [call for call in calls if self._conversation.answer(call, reply) is not None]
        if not own:
            return False
        start, alone = len(transcript.messages), len(own) == len(calls)
        transcript.messages.append(reply if alone else {"role": "assistant", "tool_calls": own})
        for call in own:
            transcript.messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": self._conversation.answer(call)}
            )
        transcript.own = [*transcript.own, *range(start, len(transcript.messages))]
        message = response.choices[0].message
        message.tool_calls = [kept for kept, call in zip(message.tool_calls, calls, strict=True) if call not in own]
        return alone
