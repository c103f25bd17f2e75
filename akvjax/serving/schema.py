"""The body of a chat request. A field that would change the answer is honoured or refused, never ignored."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from akvjax.errors import InputError
from akvjax.serving.request import Sampling

_Stop = Annotated[str, Field(max_length=1024)]
_OR_ONE = BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str])

# OpenAI's, SGLang's and vLLM's fields that are not implemented, with the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "use_beam_search": (False,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    **dict.fromkeys(["continue_final_message", "no_stop_trim", "include_stop_str_in_output", "echo"], (False,)),
    **dict.fromkeys(["regex", "ebnf", "json_schema", "structured_outputs", "stop_regex", "bad_words"], ("", [])),
    **dict.fromkeys(["reasoning_effort", "verbosity", "audio", "web_search_options", "chat_template"], ()),
    **dict.fromkeys(["guided_json", "guided_choice", "guided_regex", "guided_grammar", "allowed_token_ids"], ()),
    **dict.fromkeys(["input_ids", "truncate_prompt_tokens", "max_new_tokens", "sampling_params"], ()),
    **dict.fromkeys(["custom_logit_processor", "lora_path", "cache_salt", "drop_rule", "cache_policy"], ()),
}
_NEAR_MISS = re.compile(r"drops?(messages?|msgs?|rules?)?|repos(ition)?s?|caches?(ops|operations|polic(y|ies))?")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TemplateOptions(BaseModel, extra="forbid"):
    enable_thinking: bool | None = None


class ChatRequest(BaseModel):
    """Null means the default. Unknown fields, which routers add, are ignored."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]]
    model: str | None = None
    cache: Any = Field(None, examples=[[{"after": 3, "drop": [1, 2], "reposition": True}]])
    drop_message: Any = Field(None, examples=[{"3": [1, 2]}])
    reposition: Any = Field(None, examples=[[3]])
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=64), _OR_ONE] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    chat_template_kwargs: TemplateOptions | None = None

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
            elif _NEAR_MISS.fullmatch(re.sub(r"[\s_-]", "", name.lower())):
                raise InputError(f"There is no field {name!r}. Use cache, or drop_message and reposition.", param=name)
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs. Set logprobs to true.", param="top_logprobs")
        return self

    @property
    def sampling(self) -> Sampling:
        names = "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "top_logprobs"
        return Sampling(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            stop_token_ids=tuple(self.stop_token_ids or ()),
            **{name: value for name in names if (value := getattr(self, name)) is not None},
        )
