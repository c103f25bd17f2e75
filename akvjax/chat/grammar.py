"""Replies held to a JSON schema or to valid tool calls, by llguidance."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from akvjax.chat.calls import referred_to, types_of
from akvjax.chat.families import Family
from akvjax.chat.messages import Json
from akvjax.chat.parser import Thinking
from akvjax.errors import InputError

# The spacing that templates write, so that a call is tokenised alike in the next turn. Nor can a model pad for ever.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "coerce_one_of": True}
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Form:
    """What a reply may be, after any reasoning."""

    tools: list[Json]
    """The tools that it may call."""
    must_call: bool = False
    parallel: bool = True
    schema: Json | None = None
    """That of its content. None allows any text."""


class Matcher:
    """One reply's way through a grammar: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, param: str) -> None:
        self._matcher, self._vocab_size, self._param = matcher, vocab_size, param
        self._look_ahead()

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._vocab_size, self._param)

    def accept(self, token_id: int) -> bool:
        self._matcher.consume_token(token_id)
        self._look_ahead()
        return self._matcher.is_stopped()

    def _look_ahead(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().splitlines()[0]
            raise InputError(f"The schema in {self._param} cannot be enforced: {reason:.300}", param=self._param)


class Grammars:
    """Compiles forms for one tokenizer. Making it takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Iterable[int]) -> None:
        self._vocab_size, size = vocab_size, max(vocab_size, tokenizer.get_vocab_size())
        self._tokenizer = LLTokenizer(tokenizer.to_str(), size, sorted(end_ids) or None)
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {token.content: id for id, token in added if self._tokenizer.is_special_token(id)}

    def matcher(self, form: Form, family: Family, thinking: Thinking) -> Matcher:
        if form.tools and form.schema is not None:  # alone first, so that a fault in it is named as its own
            self.matcher(Form([], schema=form.schema), family, thinking)
        special = {name: id for name, id in self._special.items() if name in family.markup}
        grammar = LLMatcher.grammar_from_lark(_Lark(family, special).grammar(form, thinking))
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Matcher(matcher, self._vocab_size, "tools" if form.tools else "response_format")


class _Lark:
    """Writes one grammar in llguidance's Lark. Its methods give expressions, and add the rules that those need."""

    def __init__(self, family: Family, special: dict[str, int]) -> None:
        self._family, self._special, self._rules = family, special, list[str]()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

    def grammar(self, form: Form, thinking: Thinking) -> str:
        family, options = self._family, []
        if form.tools:
            call = self._rule(" | ".join(self._call(tool["function"]) for tool in form.tools))
            rest = f"{call}{'+' * (family.several and form.parallel)} {self._literal(family.closing)}"
            if form.parallel and family.between is not None:
                rest = f"{rest} ({self._literal(family.between + family.opening)} {rest})*"
            text_first = family.after_text and not (form.must_call or family.answer) and form.schema is None
            options.append(f"{(self._text_until if text_first else self._literal)(family.opening)} {rest}")
        if not form.must_call:
            text = _ANY_TEXT if family.after_text else r"/(?s:\s*[^\s{].*)?/"
            options.append(f"{self._literal(family.answer)} {text if form.schema is None else self._json(form.schema)}")
        opening, closing, gap = family.think
        reasoning = "" if thinking is Thinking.NO else self._text_until(closing + gap)
        reasoning = f"({self._literal(opening)} {reasoning})?" if thinking is Thinking.MAYBE else reasoning
        return "\n".join([f"start: {reasoning} ({' | '.join(options)})", *self._rules])

    def _call(self, function: Json) -> str:
        family, lenient = self._family, not function.get("strict")
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:  # or a model could make up arguments without end
            schema.setdefault("additionalProperties", False)
        arguments = self._parameters(schema, lenient) if family.parameter else self._json(schema, lenient)
        return (
            f"{self._literal(family.head.replace('NAME', function['name']))} {arguments} {self._literal(family.tail)}"
        )

    def _parameters(self, schema: Json, lenient: bool) -> str:
        before, after = self._family.parameter.split("VALUE")
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise InputError("In a tool's parameters, properties must be an object and required a list.", param="tools")
        parts = []
        for key, field in properties.items():
            value = self._value(field if isinstance(field, dict) else {}, schema, after, lenient)
            parts.append(f"({self._literal(before.replace('KEY', key))} {value}){'' if key in required else '?'}")
        return " ".join(parts)

    def _value(self, field: Json, root: Json, after: str, lenient: bool) -> str:
        """An argument outside JSON, and what follows it. A string is written raw there."""
        if "string" not in (types_of(field, root) or {"string"}):
            definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
            return f"{self._json(field | definitions, lenient)} {self._literal(after)}"
        if isinstance(target := referred_to(field, root), dict):
            field = target | {key: value for key, value in field.items() if key != "$ref"}
        if isinstance(options := field.get("anyOf") or field.get("oneOf"), list) and "$ref" not in json.dumps(options):
            return f"({' | '.join(self._value(o, root, after, lenient) for o in options if isinstance(o, dict))})"
        if isinstance(values := [field["const"]] if "const" in field else field.get("enum"), list):
            texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
            return f"({' | '.join(self._literal(text + after) for text in texts)})"
        return self._text_until(after, _string_pattern(field))

    def _json(self, schema: Json, lenient: bool = False) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING | {'lenient': lenient}})}")

    def _text_until(self, end: str, pattern: str = _ANY_TEXT) -> str:
        """Text up to the first tag of `end`, then all of `end`."""
        tag = end[: end.index(">") + 1]
        if self._splitter.search(tag):
            return f"{self._rule(pattern)} {self._literal(end.lstrip() if pattern == _ANY_TEXT else end)}"
        return f"{self._rule(f'({pattern}) {self._literal(tag)}', '[lazy]')} {self._literal(end.removeprefix(tag))}"

    def _literal(self, text: str) -> str:
        parts = filter(None, self._splitter.split(text))
        return " ".join(
            f"<[{self._special[p]}]>" if p in self._special else json.dumps(p, ensure_ascii=False) for p in parts
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _string_pattern(field: dict[str, Any]) -> str:
    """The lengths and the pattern that a schema sets for a string."""
    low, high, pattern = (field.get(name) for name in ("minLength", "maxLength", "pattern"))
    patterns = []
    if isinstance(low, int) or isinstance(high, int):
        patterns.append(f"/(?s:.{{{low if isinstance(low, int) else 0},{high if isinstance(high, int) else ''}}})/")
    if isinstance(pattern, str):  # a schema's pattern matches anywhere unless it is anchored
        body = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), pattern.removeprefix("^"))
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern.startswith("^"), pattern.endswith("$")))
        patterns.append(f"/{before}(?:{body.removesuffix('$')}){after}/")
    return " & ".join(patterns) or _ANY_TEXT
