"""`Service`: OpenAI's API over an engine, as calls from JSON to JSON. The HTTP routes are a thin layer on it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from akvjax.agent.policy import CachePolicy
from akvjax.chat.families import PLAIN
from akvjax.chat.forms import Form
from akvjax.chat.grammar import Grammars
from akvjax.chat.messages import Json, require_text
from akvjax.chat.operations import read_token_edits
from akvjax.chat.parser import Thinking
from akvjax.chat.reply import Reply
from akvjax.chat.template import ChatTemplate
from akvjax.errors import InputError, require_type
from akvjax.serving import limits
from akvjax.serving.choices import ChatChoice, Choice
from akvjax.serving.engine import Engine
from akvjax.serving.exchange import Event, Exchange, Order
from akvjax.serving.generation import Sampling
from akvjax.serving.planning import ChatPlan, echo, plan_chat, token_operations
from akvjax.serving.schema import Body, ChatRequest, TextRequest

_TEXT_TOKENS = 16  # OpenAI's default max_tokens for a text completion
_CONTEXT_TOKENS = 4  # enough for any character


class Service:
    """`cache_policy` is for chat requests that name no cache field. Threads may share one."""

    def __init__(
        self,
        engine: Engine,
        template: ChatTemplate,
        *,
        name: str = "default",
        cache_policy: CachePolicy | Json | str | None = None,
    ) -> None:
        require_type(engine, Engine, "Give an Engine, and then its ChatTemplate")
        require_type(template, ChatTemplate, "Give the engine's ChatTemplate")
        self.engine, self.template, self.name, self.cache_policy = engine, template, name, read_policy(cache_policy)
        self._started = int(time.time())
        self._end_ids = tuple(id for id in template.end_ids if id < engine.config.vocab_size)

    def chat(self, body: Json) -> Json:
        """The response of `/v1/chat/completions`."""
        return self._respond(ChatRequest.read(body))

    def complete(self, body: Json) -> Json:
        """The response of `/v1/completions`."""
        return self._respond(TextRequest.read(body))

    def plan(self, body: Json | ChatRequest, tenant: int = 0) -> Json:
        """The response of `/v1/cache/plan`: what a chat request's cache would be. It runs no model."""
        request = body if isinstance(body, ChatRequest) else ChatRequest.read(body)
        plan = self._plan(request, _salt(request, tenant))
        history, limit = plan.history, self.engine.config.max_positions
        sizes = {"prompt_tokens": len(history), "peak_position": history.peak_position, "position_limit": limit}
        return echo(plan.operations, history) | sizes | {"messages": plan.messages()}

    def models(self) -> Json:
        """The response of `/v1/models`."""
        model = {"id": self.name, "object": "model", "created": self._started, "owned_by": "akvjax"}
        return {"object": "list", "data": [model | {"max_model_len": self.engine.config.max_positions}]}

    def start(self, body: ChatRequest | TextRequest, notify: Callable[[Event], object], tenant: int = 0) -> Exchange:
        """Tokenise and submit a request. It goes on as the engine steps. Tenants share nothing that is cached."""
        try:
            salt = _salt(body, tenant)
            order = self._chat_order(body, salt) if isinstance(body, ChatRequest) else self._text_order(body, salt)
            tokens = sum(map(len, order.histories)) * (body.n or 1)
            limits.require_at_most(tokens, limits.CHOICE_TOKENS, "The request", "prompt tokens, times n")
            return Exchange(order, self.engine, self.name, notify)
        except InputError as error:  # the engine does not know what the request called these
            if error.param in (None, "prompt"):
                error.param = "messages" if isinstance(body, ChatRequest) else "prompt"
            elif error.param == "max_tokens" and body.max_completion_tokens:
                error.param = "max_completion_tokens"
            raise

    def _respond(self, body: ChatRequest | TextRequest) -> Json:
        if body.stream:
            raise InputError("Only the HTTP server streams. Leave stream out.", param="stream")
        exchange = self.start(body, lambda _: None)
        try:
            self.engine.wait(exchange.futures)
            return exchange.response()
        finally:
            exchange.cancel()

    def _plan(self, body: ChatRequest, salt: str) -> ChatPlan:
        return plan_chat(body, self.template, self.cache_policy, self.engine.config.max_positions, salt)

    def _chat_order(self, body: ChatRequest, salt: str) -> Order:
        for number, message in enumerate(body.messages):
            match message:  # a template may leave out an assistant's reasoning, but nothing of the others
                case {"role": "system" | "developer" | "user" | "tool", "content": str(text)}:
                    self._require_could_fit(text, f"messages[{number}].content")
        sampling, plan = body.sampling(body.top_logprobs), self._plan(body, salt)
        prompt, form = plan.prompt, body.form(plan.prompt.tools)
        if form.must_call and prompt.family is PLAIN and body.parallel_tool_calls is None:
            form = replace(form, parallel=False)  # a model that never learnt to call does not know when to stop
        # A grammar keeps the model to the tools that are allowed. It also ends the reply, which ignore_eos forbids.
        barred = len(form.tools) < len(prompt.tools) and not sampling.ignore_eos
        strict = any(tool["function"].get("strict") for tool in form.tools)
        held = form.must_call or barred or strict or form.schema is not None
        matcher = self._grammars.matcher(form, prompt.family, prompt.thinking) if held else None
        replies = [Reply(self.template.vocabulary, body.stop or ()) for _ in range(body.n or 1)]
        choices: list[Choice] = [
            ChatChoice(index, reply, bool(body.logprobs), prompt.parser(bool(form.tools), form.parallel))
            for index, reply in enumerate(replies)
        ]
        cache, stream = echo(plan.operations, plan.history), _stream(body, plan.names_cache_field)
        return Order([plan.history], choices, self._with_ends(sampling, held), matcher, cache, *stream, salt)

    def _text_order(self, body: TextRequest, salt: str) -> Order:
        sampling, schema, histories = body.sampling(body.logprobs, _TEXT_TOKENS), body.content_schema, []
        for prompt in body.prompts:
            if isinstance(prompt, str):
                require_text(prompt, "prompt")
                self._require_could_fit("" if body.cache else prompt, "the prompt")
            ids = self.template.tokenizer.encode_batch_fast([prompt])[0].ids if isinstance(prompt, str) else prompt
            histories.append(limits.history_within(ids, read_token_edits(body.cache, len(ids))))
        matcher = None if schema is None else self._grammars.matcher(Form([], schema=schema), PLAIN, Thinking.NO)
        ends = [history.tokens[-_CONTEXT_TOKENS:].tolist() for history in histories for _ in range(body.n or 1)]
        replies = [Reply(self.template.vocabulary, body.stop or (), end) for end in ends]
        choices = [Choice(index, reply, body.logprobs is not None) for index, reply in enumerate(replies)]
        cache, stream = echo(token_operations(histories[0]), histories[0]), _stream(body, body.cache is not None)
        return Order(histories, choices, self._with_ends(sampling, matcher is not None), matcher, cache, *stream, salt)

    def _require_could_fit(self, text: str, name: str) -> None:
        limits.require_could_fit(text, self.template.tokenizer, self.engine.config.max_positions, name)

    def _with_ends(self, sampling: Sampling, held: bool) -> Sampling:
        """Add the template's end tokens. A grammar allows one only where the reply is complete, so it ends there."""
        if sampling.ignore_eos and not held:
            return sampling
        return replace(sampling, ignore_eos=False, stop_token_ids=(*sampling.stop_token_ids, *self._end_ids))

    @cached_property
    def _grammars(self) -> Grammars:
        size = self.engine.config.vocab_size
        ends = {*self._end_ids, *(id for id in self.engine.config.eos_token_ids if id < size)}
        return Grammars(self.template.tokenizer, size, ends)


def read_policy(policy: Any) -> CachePolicy | None:
    return policy if policy is None or isinstance(policy, CachePolicy) else CachePolicy.from_json(policy)


def salt_prefix(tenant: int) -> str:
    """What the engine's salts for this tenant start with, and no other's do. With no keys, 0 is everyone."""
    return f"{tenant}:" if tenant else ""


def _salt(body: Body, tenant: int) -> str:
    return salt_prefix(tenant) + (body.cache_salt or "")


def _stream(body: Body, names_cache_field: bool) -> tuple[bool, bool]:
    """Whether to stream, and whether the stream ends with a usage chunk."""
    return bool(body.stream), names_cache_field or bool(body.stream_options and body.stream_options.include_usage)
