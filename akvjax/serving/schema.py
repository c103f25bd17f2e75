"""The bodies of requests. A field that would change the answer is honoured or refused, never ignored."""

import re
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from akvjax.chat.forms import Form
from akvjax.chat.messages import Json
from akvjax.chat.operations import FIELDS
from akvjax.errors import InputError
from akvjax.serving import limits
from akvjax.serving.generation import MAX_TOP_LOGPROBS, Sampling

_Stop = Annotated[str, Field(max_length=1024)]
_OR_ONE = BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str])

# OpenAI's, SGLang's and vLLM's fields that a route may lack, with the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["min_tokens", "min_new_tokens"], (0,)),
    **dict.fromkeys(["functions", "tools", "documents"], ([],)),
    **dict.fromkeys(["function_call", "tool_choice"], ("none", "auto")),
    "modalities": (["text"],),
    **dict.fromkeys(
        ["skip_special_tokens", "add_generation_prompt", "separate_reasoning", "stream_reasoning"], (True,)
    ),
    **dict.fromkeys(["continue_final_message", "no_stop_trim", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["echo", "use_beam_search", "return_hidden_states"], (False,)),
    **dict.fromkeys(["regex", "ebnf", "json_schema", "structured_outputs", "stop_regex", "bad_words"], ("", [])),
    "suffix": ("",),
    "verbosity": ("medium",),
    **dict.fromkeys(["audio", "web_search_options", "chat_template", "prompt_logprobs", "structural_tag"], ()),
    **dict.fromkeys(["guided_json", "guided_choice", "guided_regex", "guided_grammar", "allowed_token_ids"], ()),
    **dict.fromkeys(["input_ids", "truncate_prompt_tokens", "max_new_tokens", "sampling_params"], ()),
    **dict.fromkeys(["custom_logit_processor", "lora_path", "session_params"], ()),
}
_LONGEST_NAME = 80  # that could be meant as one of ours
_NEAR_MISS = re.compile(
    r"drops?(msgs?|tokens?)?|repos(at)?|caches?(ops|operations)?|(dropmessage|droprule|reposition|cachepolic).*"
    r"|(rolling|message|thinking|text|keeptext)drop|preservethinkinghistory"
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel, extra="forbid"):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(BaseModel):
    """What chat and text completions share. Null means the default. Unknown fields, which routers add, are ignored."""

    model_config = ConfigDict(extra="allow", strict=True)
    cache_fields: ClassVar[str]

    model: str | None = None
    cache: Any = None
    cache_salt: str | None = Field(None, max_length=256)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=limits.CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Any, float] | None = None
    stop: Annotated[list[_Stop], _OR_ONE] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @classmethod
    def read(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise InputError("The body must be a JSON object.")
        limits.require_small_fields(body)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _as_input_error(dict(error.errors()[0])) from None

    @model_validator(mode="after")
    def _refuse_what_would_be_lost(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None:
                continue
            if name in _UNSUPPORTED:
                if value not in _UNSUPPORTED[name]:
                    raise InputError(f"{name}={value!r:.80} is not supported. Leave {name} out.", param=name)
            elif name == "extra_body":
                raise InputError("extra_body is a client's option. In JSON, put its fields at the top.", param=name)
            elif _is_near_miss(name):
                raise InputError(f"There is no field {name!r} here. Use {self.cache_fields}.", param=name)
        return self

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def content_schema(self) -> Json | None:
        """The schema that `response_format` sets."""
        if not (shape := self.response_format) or shape.type == "text":
            return None
        if (shape.type == "json_schema") != (shape.json_schema is not None):
            where = "response_format.json_schema"
            raise InputError(f'Give {where}, as {{"name": ..., "schema": ...}}, with that type alone.', param=where)
        schema = shape.json_schema.schema_ if shape.json_schema else None
        return {"type": "object"} if schema is None else schema

    def sampling(self, top_logprobs: int | None, default_max_tokens: int | None = None) -> Sampling:
        penalties = "frequency_penalty", "presence_penalty", "repetition_penalty"
        names = "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", *penalties
        lengths = self.max_completion_tokens, self.max_tokens, default_max_tokens
        if bad := [key for key in self.logit_bias or {} if not re.fullmatch("[0-9]{1,10}", str(key))]:
            raise InputError(f"logit_bias has the key {bad[0]!r:.80}. Use token ids.", param="logit_bias")
        return Sampling(
            max_tokens=next((length for length in lengths if length is not None), None),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            top_logprobs=top_logprobs or 0,
            logit_bias={int(key): bias for key, bias in (self.logit_bias or {}).items()},
            **{name: value for name in names if (value := getattr(self, name)) is not None},
        )


class ChatRequest(Body):
    cache_fields = "cache, cache_policy, drop_rule, drop_message, reposition or chat_template_kwargs"

    messages: list[Any]
    cache_policy: Any = None
    drop_rule: Any = None
    drop_message: Any = None
    reposition: Any = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: Json | None = None

    @model_validator(mode="after")
    def _require_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs. Set logprobs to true.", param="top_logprobs")
        return self

    def form(self, tools: list[Json]) -> Form:
        """What the reply may be, where these tools are on offer."""
        names: list[Any]
        match self.tool_choice or "auto":
            case "none":
                tools, mode, names = [], "auto", []
            case "auto" | "required" as mode:
                names = []
            case {"type": "function", "function": {"name": str(name)}}:
                mode, names = "named", [name]
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                names = [(tool.get("function") if isinstance(tool, dict) else None) for tool in listed]
                names = [name.get("name") if isinstance(name, dict) else None for name in names] or [None]
            case other:
                forms = 'none, auto, required, or {"type": "function", "function": {"name": ...}}'
                raise InputError(f"tool_choice is {other!r:.80}. Use {forms}.", param="tool_choice")
        offered = [tool["function"]["name"] for tool in tools]
        if missing := [name for name in names if name not in offered]:
            raise InputError(f"tool_choice names {missing[0]!r:.80}, which is not in tools.", param="tool_choice")
        if mode != "auto" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools. Give some.", param="tool_choice")
        allowed = [tool for tool in tools if not names or tool["function"]["name"] in names]
        return Form(
            allowed, mode != "auto", self.parallel_tool_calls is not False and mode != "named", self.content_schema
        )


class TextRequest(Body):
    cache_fields = "cache, with the indices of tokens"

    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def choices(self) -> int:
        return len(self.prompts) * (self.n or 1)

    @cached_property
    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})

        prompts = [self.prompt] if is_one(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(is_one, prompts)):
            raise InputError(
                f"prompt is {self.prompt!r:.80}. Give text, token ids, or a list of those.", param="prompt"
            )
        limits.require_at_most(len(prompts) * (self.n or 1), limits.CHOICES, "prompt, with n,", "choices", "prompt")
        if len(prompts) > 1 and self.cache is not None:
            raise InputError("cache goes by the tokens of one prompt. Send one prompt with it.", param="cache")
        return prompts


def _is_near_miss(name: str) -> bool:
    if len(name) > _LONGEST_NAME:
        return False
    return bool(
        _NEAR_MISS.fullmatch(re.sub(r"[\s_-]", "", name.lower())) or get_close_matches(name, FIELDS[1:], 1, 0.85)
    )


def _as_input_error(problem: Json) -> InputError:
    """One of pydantic's complaints, in this project's words."""
    cause, path = problem.get("ctx", {}).get("error"), problem["loc"]
    if isinstance(cause, InputError):
        return cause
    name = ".".join(str(part) for part in path if isinstance(part, int) or part.isidentifier())
    found = "" if problem["type"] == "missing" else f" is {problem['input']!r:.80}"
    return InputError(f"{name}{found}: {problem['msg']}.", param=name)
