"""How each family of models writes reasoning and tool calls. Parser and grammar both work from these descriptions."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """A block of calls is `opening`, then `head`, the arguments and `tail` for each call, then `closing`.

    Grammars follow these strings exactly. The parser allows any white space between their tags.
    """

    name: str
    opening: str
    head: str
    """NAME stands for the tool's name."""
    tail: str
    closing: str
    parameter: str = ""
    """One argument, with KEY and VALUE standing for its parts. Without it, the arguments are a JSON object."""
    between: str | None = None
    """What separates two blocks. None if there is only one."""
    several: bool = False
    """Whether a block can hold several calls."""
    after_text: bool = True
    """Whether calls can follow text."""
    think: tuple[str, str, str] = ("<think>", "</think>", "\n\n")
    """What opens reasoning, what closes it, and what comes between that and the rest."""
    answer: str = ""
    """What opens the content."""
    lead_in: str = ""
    """What may come before a block: a tag, or where calls can follow text, what opens that text."""
    ends: tuple[str, ...] = ()
    """Tokens that end a reply, whatever the model's config says."""
    # Where models write more forms than grammars allow:
    openers: tuple[str, ...] = ()
    """Text that begins a block, if not `opening`."""
    head_pattern: str = ""
    """A regular expression for `head`, with a group for the name."""
    skipped: tuple[str, ...] = ()
    """Markup that is left out of the content."""
    sign: str = ""
    """What its templates write in a call to NAME, if not `opening` and `head`."""

    @property
    def markup(self) -> str:
        """All of its text that may hold special tokens."""
        return "".join([self.opening, self.head, self.tail, self.closing, self.parameter, *self.think, *self.skipped])


HERMES = Family("hermes", "<tool_call>\n", '{"name": "NAME", "arguments": ', "}", "\n</tool_call>", between="\n")
PLAIN = replace(HERMES, name="plain")
"""For templates with no tools, or with a form of call that is not listed here."""

FAMILIES = (
    HERMES,
    Family(
        "qwen3-coder",
        opening="<tool_call>\n",
        head="<function=NAME>\n",
        parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
        tail="</function>\n",
        closing="</tool_call>",
        between="\n",
    ),
    Family(
        "minimax-m2",
        opening="<minimax:tool_call>\n",
        head='<invoke name="NAME">\n',
        parameter='<parameter name="KEY">VALUE</parameter>\n',
        tail="</invoke>\n",
        closing="</minimax:tool_call>",
        several=True,
    ),
    Family(
        "mirothinker",
        opening="<use_mcp_tool>\n",
        head="<server_name>default</server_name>\n<tool_name>NAME</tool_name>\n<arguments>\n",
        head_pattern=r"\s*<server_name>[^<]*</server_name>\s*<tool_name>\s*([^\s<]+)\s*</tool_name>\s*<arguments>",
        tail="\n</arguments>\n",
        closing="</use_mcp_tool>",
        between="\n\n",
    ),
    Family(
        "harmony",
        opening="<|channel|>commentary to=functions.",
        openers=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
        head="NAME <|constrain|>json<|message|>",
        head_pattern=r"([^\s<]++)(?:<\|channel\|>|<\|constrain\|>|[\w ]){0,80}<\|message\|>",
        tail="",
        closing="",
        think=("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
        answer="<|channel|>final<|message|>",
        lead_in="<|channel|>commentary<|message|>",
        skipped=(
            "<|channel|>final<|message|>",
            *(f"<|channel|>final{gap}<|constrain|>{kind}<|message|>" for gap in ("", " ") for kind in ("json", "JSON")),
            "<|channel|>commentary<|message|>",
            "<|start|>assistant",
            "<|end|>",
        ),
        ends=("<|call|>", "<|return|>"),
        sign="to=functions.NAME",
    ),
    Family(
        "llama3",
        opening="",
        openers=("{",),
        head='{"name": "NAME", "parameters": ',
        tail="}",
        closing="",
        after_text=False,
        lead_in="<|python_tag|>",
        skipped=("<|python_tag|>",),
        ends=("<|eom_id|>", "<|eot_id|>"),
    ),
)


def family_of(rendered: str, name: str) -> Family:
    """The family of a template that wrote this for a call to the tool `name`."""
    for family in FAMILIES:
        sign = (family.sign or family.opening + family.head).replace("NAME", name)
        if "".join(sign.split()) in "".join(rendered.split()):
            return family
    return PLAIN
