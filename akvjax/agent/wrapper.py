"""`with_policy`: a policy for a loop that someone else wrote."""

import copy
import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from akvjax.agent import steps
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
        self._client, self._conversation = client, conversation
        is_async = inspect.iscoroutinefunction(inspect.unwrap(client.chat.completions.create))
        create = self._create_async if is_async else self._create
        self.chat = SimpleNamespace(completions=SimpleNamespace(create=create))

    @property
    def transcript(self) -> Transcript:
        return self._conversation.transcript

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "with_")) or name in ("copy", "beta", "responses"):
            raise AttributeError(f"{name} would bypass the policy. Use it on the client before with_policy.")
        return getattr(self._client, name)

    def _create(self, *, messages: Any, **request: Any) -> Any:
        return steps.run(self._steps(messages, request))

    async def _create_async(self, *, messages: Any, **request: Any) -> Any:
        return await steps.run_async(self._steps(messages, request))

    def _steps(self, messages: Any, request: Json) -> Steps[Any]:
        has_tool = self._conversation.policy_with_tool is not None
        if has_tool and (request.get("stream") or (request.get("n") or 1) > 1):
            raise InputError("A cache tool needs one whole reply at a time. Leave stream and n out.", param="stream")
        transcript, new = self.transcript, self._new(list(map(plain, messages)))
        before = {name: copy.copy(value) for name, value in vars(transcript).items() if name != "usage"}
        try:
            self._append(new)
            for _ in range(MAX_OWN_TURNS):
                response = yield from self._conversation.ask(request)
                if not has_tool or not self._take_own_calls(response):
                    return response
            return (yield from self._conversation.ask(request | {"tool_choice": "none"}))
        except BaseException:  # the loop may try again with other messages
            vars(transcript).update(before)
            raise

    def _new(self, messages: list[Message]) -> list[Message]:
        """Those that the transcript lacks, after checking that the rest are as they were."""
        given, own, reply_is_given = list[Message](), set(self.transcript.own), False
        for index, message in enumerate(self.transcript.messages):
            reply_is_given = index not in own if message["role"] == "assistant" else reply_is_given
            if index not in own:
                given.append(message)
            elif reply_is_given:  # this answers a call that the loop's copy of that reply lacks
                calls = [call for call in given[-1]["tool_calls"] if call["id"] != message["tool_call_id"]]
                given[-1] = given[-1] | {"tool_calls": calls}
        for index, message in enumerate(given):
            now = messages[index : index + 1]
            if not now or (now != [message] and read_messages(now) != read_messages([message])):
                raise InputError(
                    f"messages[{index}] is missing or has changed since the last call. Operations go by index, so only "
                    "append messages, and call with_policy again for another conversation.",
                    param=f"messages[{index}]",
                )
        new = copy.deepcopy(messages[len(given) :])
        return [m | {"tool_calls": list(map(plain, m["tool_calls"]))} if m.get("tool_calls") else m for m in new]

    def _append(self, new: list[Message]) -> None:
        """If they start with the last reply, put its withheld calls back, so that it is as the model wrote it."""
        transcript, calls = self.transcript, new[0].get("tool_calls") or [] if new else []
        withheld = {call["id"]: call for call in transcript.withheld}
        if calls and all(call["id"] in withheld for call in calls):
            kept = {call["id"]: call for call in calls}
            transcript.messages.append(new.pop(0) | {"tool_calls": list((withheld | kept).values())})
            self._answer([call for id, call in withheld.items() if id not in kept])
        transcript.messages += new
        transcript.withheld = []

    def _take_own_calls(self, response: Any) -> bool:
        """Take the cache tool's calls out of the response. If it has no others, answer them, and say so."""
        transcript, reply = self.transcript, as_json(response)["choices"][0]["message"]
        calls, message = reply.get("tool_calls") or [], response.choices[0].message
        others = [n for n, call in enumerate(calls) if self._conversation.answer(call, reply) is None]
        if calls and not others:
            transcript.own.append(len(transcript.messages))
            transcript.messages.append(reply)
            self._answer(calls)
            return True
        if len(others) < len(calls):
            transcript.withheld, message.tool_calls = calls, [message.tool_calls[n] for n in others]
        return False

    def _answer(self, calls: list[Json]) -> None:
        for call in calls:
            result = {"role": "tool", "tool_call_id": call["id"], "content": self._conversation.answer(call)}
            self.transcript.own.append(len(self.transcript.messages))
            self.transcript.messages.append(result)
