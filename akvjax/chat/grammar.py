"""Replies held to a JSON schema or to valid tool calls, by llguidance."""

import copy
import re
from collections.abc import Iterable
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
from akvjax.errors import InputError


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
            reason = " ".join(before_the_grammar.split())
            raise InputError(f"The schema in {self._param} cannot be enforced: {reason:.200}.", param=self._param)


class Grammars:
    """Compiles forms for one tokenizer. Making it takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Iterable[int]) -> None:
        self._vocab_size, size = vocab_size, max(vocab_size, tokenizer.get_vocab_size())
        self._tokenizer = LLTokenizer(tokenizer.to_str(), size, sorted(end_ids) or None)
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {token.content: id for id, token in added if self._tokenizer.is_special_token(id)}

    def matcher(self, form: Form, family: Family, thinking: Thinking) -> Matcher:
        with suppress(InputError):
            return self._compile(form, family, thinking)
        # Try each schema alone, to name the one at fault.
        self._compile(Form([], schema=form.schema), family, thinking)
        return self._compile(replace(form, tools=[self._enforceable(t, family) for t in form.tools]), family, thinking)

    def _enforceable(self, tool: Json, family: Family) -> Json:
        """A tool that is not strict may take any arguments, where its schema is beyond llguidance."""
        name = tool["function"]["name"]
        try:
            self._compile(Form([tool], must_call=True), family, Thinking.NO)
        except InputError as error:
            if tool["function"].get("strict"):
                raise InputError(f"{error} Change that of {name}, or set strict to false.", param="tools") from None
            return {"function": {"name": name, "parameters": {"type": "object"}}}
        return tool

    def _compile(self, form: Form, family: Family, thinking: Thinking) -> Matcher:
        special = {name: id for name, id in self._special.items() if name in family.markup}
        grammar = LLMatcher.grammar_from_lark(Lark(family, special).grammar(form, thinking))
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Matcher(matcher, self._vocab_size, "tools" if form.tools else "response_format")
