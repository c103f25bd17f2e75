"""What a reply may be, and that as a grammar in llguidance's Lark."""

import json
import re
from dataclasses import dataclass

from akvjax.chat.families import Family
from akvjax.chat.messages import Json
from akvjax.chat.parser import Thinking
from akvjax.chat.schemas import Field, Shape, shapes_of, standalone, types_of, values_of
from akvjax.chat.sizes import Allowance, require_tractable

# The spacing that templates write, so that a call is tokenised alike in the next turn. Nor can a model pad for ever.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "coerce_one_of": True}
_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r"/[\w.-]{1,64}/"
_NO_CALL = _ANY_TEXT + r""" & ~/\s*\{\s*"(name|type|parameters)"(?s:.*)/"""  # where a call is bare JSON


@dataclass(frozen=True)
class Form:
    """What a reply may be, after any reasoning."""

    tools: list[Json]
    """The tools that it may call."""
    must_call: bool = False
    parallel: bool = True
    schema: Json | None = None
    """That of its content. None allows any text."""


class Lark:
    """Writes one grammar, given the ids of special tokens. Its methods give expressions, and add the rules for them.

    A schema that is past the limits gets a `ValueError`.
    """

    def __init__(self, family: Family, special: dict[str, int], allowance: Allowance) -> None:
        self._family, self._special, self._rules = family, special, list[str]()
        self._counted = allowance.spend
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

    def grammar(self, form: Form, thinking: Thinking) -> str:
        family, kinds = self._family, []
        require_tractable(form.schema)
        if form.tools:
            call = self._rule(" | ".join(self._call(tool["function"]) for tool in form.tools))
            rest = f"{call}{'+' * (family.several and form.parallel)} {self._literal(family.closing)}"
            if form.parallel and family.between is not None:
                rest = f"{rest} ({self._literal(family.between + family.opening)} {rest})*"
            kinds.append(f"{self._opening(with_text=not form.must_call and form.schema is None)} {rest}")
        if not form.must_call:
            text = self._terminal(_NO_CALL) if form.tools and not family.after_text else _ANY_TEXT
            kinds.append(f"{self._literal(family.answer)} {text if form.schema is None else self._json(form.schema)}")
        opening, closing, gap = family.think
        reasoning = "" if thinking is Thinking.NO else self._text_until(closing + gap)
        reasoning = f"({self._literal(opening)} {reasoning})?" if thinking is Thinking.MAYBE else reasoning
        return "\n".join([f"start: {reasoning} ({' | '.join(kinds)})", *self._rules])

    def _opening(self, with_text: bool) -> str:
        family = self._family
        if not family.after_text:
            return f"({self._literal(family.lead_in)})? {self._literal(family.opening)}"
        if not with_text:
            return self._literal(family.opening)
        if not family.lead_in:
            return self._text_until(family.opening)
        section = f"{self._literal(family.lead_in)} {self._text_until(''.join(family.think[1:]))}"
        return f"({section})? {self._literal(family.opening)}"

    def _call(self, function: Json) -> str:
        family, lenient = self._family, not function.get("strict")
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:  # or a model could make up arguments without end
            schema.setdefault("additionalProperties", False)
        require_tractable(schema)
        if not family.parameter:
            arguments = self._json(schema, lenient)
        elif shapes := shapes_of(schema):
            arguments = self._rule(" | ".join(self._parameters(shape, schema, lenient) for shape in shapes))
        else:
            raise ValueError("its references and unions make too many combinations")
        head = family.head.replace("NAME", function["name"])
        return f"{self._literal(head)} {arguments} {self._literal(family.tail)}"

    def _parameters(self, shape: Shape, root: Json, lenient: bool) -> str:
        (before, after), parts = self._family.parameter.split("VALUE"), ['""']
        for key, field in shape.fields.items():
            argument = f"({self._literal(before.replace('KEY', key))} {self._value(field, root, after, lenient)})"
            parts.append(argument if key in shape.required else f"{argument}?")
        if shape.others:
            left, right = map(self._literal, before.split("KEY"))
            parts.append(f"({left} {_ANY_KEY} {right} {self._value(shape.others, root, after, lenient)})*")
        return " ".join(parts)

    def _value(self, field: Field, root: Json, after: str, lenient: bool) -> str:
        """An argument outside JSON, and what follows it. A string is written raw there."""
        forms: list[str] = []
        for option in field.options:
            if values := values_of(option):
                forms += (self._literal((v if isinstance(v, str) else json.dumps(v)) + after) for v in values)
            elif "string" in (types_of(option) or {"string"}) and "$ref" not in option:
                forms.append(self._text_until(after, _string_pattern(option)))
            else:
                forms.append(f"{self._json(standalone(option, root), lenient)} {self._literal(after)}")
        return f"({' | '.join(forms)})"

    def _json(self, schema: Json, lenient: bool = False) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING | {'lenient': lenient}})}")

    def _text_until(self, end: str, pattern: str = _ANY_TEXT) -> str:
        """Text up to the first tag of `end`, then all of `end`."""
        tag = end[: end.index(">") + 1]
        if self._splitter.search(tag):
            return f"{self._terminal(pattern)} {self._literal(end.lstrip() if pattern == _ANY_TEXT else end)}"
        return f"{self._rule(f'({pattern}) {self._literal(tag)}', '[lazy]')} {self._literal(end.removeprefix(tag))}"

    def _literal(self, text: str) -> str:
        parts = filter(None, self._splitter.split(self._counted(text)))
        return " ".join(
            f"<[{self._special[p]}]>" if p in self._special else json.dumps(p, ensure_ascii=False) for p in parts
        )

    def _terminal(self, pattern: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {self._counted(pattern)}")
        return self._rules[-1].partition(":")[0]

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {self._counted(body)}")
        return name


def _string_pattern(field: Json) -> str:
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
