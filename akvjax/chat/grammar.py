"""Replies held to a JSON schema or to valid tool calls, by llguidance."""

import copy
import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from akvjax.chat.families import Family
from akvjax.chat.forms import Form, Lark
from akvjax.chat.messages import Json
from akvjax.chat.parser import Thinking
from akvjax.chat.sizes import MAX_GRAMMAR_CHARACTERS, STACK_BYTES, Allowance
from akvjax.errors import InputError

_STACK_SIZE_LOCK = threading.Lock()  # that setting is the whole process's


class Matcher:
    """One reply's way through a grammar: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, param: str) -> None:
        self._matcher, self._vocab_size, self._param = matcher, vocab_size, param
        self._look_ahead()

    def copy(self) -> Self:
        other = copy.copy(self)  # `allowed` is replaced at each token and never written to, so it can be shared
        other._matcher = self._matcher.deep_copy()
        return other

    def accept(self, token_id: int) -> bool:
        self._matcher.consume_token(token_id)
        self._look_ahead()
        return self._matcher.is_stopped()

    def _look_ahead(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        if self._matcher.is_error():
            before_the_grammar = re.split(r"\n *\d+ \|", self._matcher.get_error())[0]
            raise _cannot_be_enforced(self._param, " ".join(before_the_grammar.split()))


class Grammars:
    """Compiles forms for one tokenizer. Making it takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Iterable[int]) -> None:
        self._vocab_size, size = vocab_size, max(vocab_size, tokenizer.get_vocab_size())
        self._tokenizer = LLTokenizer(tokenizer.to_str(), size, sorted(end_ids) or None)
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {token.content: id for id, token in added if self._tokenizer.is_special_token(id)}

    def matcher(self, form: Form, family: Family, thinking: Thinking) -> Matcher:
        with ThreadPoolExecutor(1) as thread:  # a chain of references would overflow an ordinary thread's stack
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    compiled = thread.submit(self._matcher, form, family, thinking)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _matcher(self, form: Form, family: Family, thinking: Thinking) -> Matcher:
        with suppress(InputError):
            return self._compile(form, family, thinking, Allowance())
        # Try each schema alone, to name the one at fault. Strict tools have first claim on the allowance.
        self._compile(Form([], schema=form.schema), family, thinking, Allowance())
        shared = Allowance(MAX_GRAMMAR_CHARACTERS // 2)
        strict_first = sorted(form.tools, key=lambda tool: not tool["function"].get("strict"))
        tools = [self._enforceable(tool, family, shared) for tool in strict_first]
        return self._compile(replace(form, tools=tools), family, thinking, Allowance())

    def _enforceable(self, tool: Json, family: Family, allowance: Allowance) -> Json:
        """A tool that is not strict may take any arguments, where its schema is beyond llguidance."""
        name = tool["function"]["name"]
        try:
            self._compile(Form([tool], must_call=True), family, Thinking.NO, allowance)
        except InputError as error:
            if tool["function"].get("strict"):
                raise InputError(f"{error} Change that of {name}, or set strict to false.", param="tools") from None
            return {"function": {"name": name, "parameters": {"type": "object"}}}
        return tool

    def _compile(self, form: Form, family: Family, thinking: Thinking, allowance: Allowance) -> Matcher:
        special = {name: id for name, id in self._special.items() if name in family.markup}
        param = "tools" if form.tools else "response_format"
        try:
            grammar = LLMatcher.grammar_from_lark(Lark(family, special, allowance).grammar(form, thinking))
        except ValueError as error:
            raise _cannot_be_enforced(param, str(error)) from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Matcher(matcher, self._vocab_size, param)


def _cannot_be_enforced(param: str, reason: str) -> InputError:
    return InputError(f"The schema in {param} cannot be enforced: {reason:.200}.", param=param)
