"""`ChatTemplate`: messages and the operations on them become a `History`."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from akvjax.cache.history import History
from akvjax.chat.dialect import Dialect
from akvjax.chat.encoder import Encoder
from akvjax.chat.messages import Json, Message, read_messages, read_tools
from akvjax.chat.operations import read_operations
from akvjax.chat.prompt import Prompt
from akvjax.chat.reply import Vocabulary
from akvjax.chat.view import view
from akvjax.drawing.messages import ConversationView
from akvjax.errors import InputError
from akvjax.models.checkpoint import Source, fetch, position_limit

_FILES = ("config.json", "tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "*chat_template*")
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """The tokenizer and chat template of a hub id or a folder. Threads may share one.

    Control tokens inside a message stay text. Keyword arguments that are not listed go to the template.
    """

    def __init__(self, source: Source) -> None:
        from transformers import AutoTokenizer  # seconds to import

        self._folder = folder = fetch(source, *_FILES)
        try:
            loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            sources = loaded.get_chat_template(), loaded.get_chat_template(tools=[])  # a few have one for tools
            self.tokenizer: Tokenizer = loaded.backend_tokenizer
            self.tokenizer.no_truncation()  # the limit is on positions, not on the prompt's length
            self.tokenizer.no_padding()
            self._encoder = Encoder(self.tokenizer, "".join(sources))
            special = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
            self._dialects = list(map(cache(lambda text: Dialect(text, self._encoder, special)), sources))
        except (OSError, ValueError, TypeError, TemplateError) as error:
            raise InputError(
                f"{source} has no tokenizer with a chat template ({str(error).splitlines()[0]:.120}). Use an "
                "instruction-tuned model, or name one as tokenizer_path."
            ) from error
        self.family = self._dialects[1].family
        """How the model writes tool calls."""
        self.opens_thinking = self._dialects[1].opens_thinking
        ends = map(self.tokenizer.token_to_id, [special.get("eos_token", ""), *self.family.ends])
        self.end_ids = sorted({id for id in ends if id is not None})
        """The tokens that end a reply."""
        added = self.tokenizer.get_added_tokens_decoder().items()
        tags = {
            id: token.content for id, token in added if token.content in self.family.markup and token.content.strip()
        }
        self.vocabulary = Vocabulary(self.tokenizer, {id for id, token in added if token.special} - tags.keys(), tags)

    @property
    def position_limit(self) -> int | None:
        """That of the model whose config.json is beside the tokenizer, if there is one."""
        return position_limit(self._folder)

    def prompt(self, messages: Messages, *, tools: Sequence[Json] | None = None, **variables: Any) -> Prompt:
        return self.render(read_messages(messages), read_tools(tools), variables)

    def render(self, messages: list[Message], tools: list[Json], variables: Json, salt: str = "") -> Prompt:
        """As `prompt`, for messages and tools that have been read already. Salts share no memory of tokenising."""
        return Prompt(self._dialects[bool(tools)], self._encoder, messages, tools, variables, salt)

    @staticmethod
    def variables(chat_template_kwargs: Json | None, reasoning_effort: str | None) -> Json:
        """The template's variables for these two fields of a request. Each template reads one of these, or neither."""
        level = _LEVELS.get(reasoning_effort or "", reasoning_effort)
        implied = {"reasoning_effort": level, "enable_thinking": reasoning_effort != "none"} if level else {}
        return implied | (chat_template_kwargs or {})

    def history(
        self, messages: Messages, cache: Messages = (), *, tools: Sequence[Json] | None = None, **variables: Any
    ) -> History:
        """The prompt for the assistant's next turn, with the operations in `cache` where they fire.

        They are spelled as in a request: `[{"after": 3, "drop": [1, 2], "reposition": True}]`.
        """
        prompt = self.prompt(messages, tools=tools, **variables)
        return prompt.history(read_operations({"cache": list(cache)}, len(messages)))

    def spans(self, messages: Messages, *, tools: Sequence[Json] | None = None, **variables: Any) -> list[range]:
        """The token indices that each message owns."""
        return self.prompt(messages, tools=tools, **variables).spans

    def show(
        self, messages: Messages, cache: Messages = (), *, tools: Sequence[Json] | None = None, **variables: Any
    ) -> ConversationView:
        """A table of what `history` makes of these: each message's role, tokens and first words, and its drops."""
        prompt = self.prompt(messages, tools=tools, **variables)
        return view(prompt, read_operations({"cache": list(cache)}, len(messages)))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids))
