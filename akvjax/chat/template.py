"""`ChatTemplate`: messages and the operations on them become a `History`."""

import copy
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from jinja2 import TemplateError
from tokenizers import Tokenizer

from akvjax.cache.history import History
from akvjax.chat.messages import Message, normalise
from akvjax.chat.operations import read_operations
from akvjax.chat.spans import message_spans
from akvjax.errors import InputError
from akvjax.models.checkpoint import Source, fetch

_FILES = ("config.json", "tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.jinja")


class ChatTemplate:
    """The tokenizer and chat template of a hub id or a folder. Control tokens inside a message stay text."""

    def __init__(self, source: Source) -> None:
        from transformers import AutoTokenizer  # seconds to import

        folder = fetch(source, *_FILES)
        try:
            self._encoder: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._source = self._encoder.get_chat_template()
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{source} has no tokenizer with a chat template ({str(error).splitlines()[0]:.120}). Use an "
                "instruction-tuned model, or name one as tokenizer_path."
            ) from error
        self._encoder.model_max_length = sys.maxsize  # the limit is on positions, not on the prompt's length
        self._control_tokens = [token for token in self._encoder.get_added_vocab() if not token.isspace()]
        self._encoding = threading.Lock()  # encoding changes the tokenizer's settings as it goes
        self.tokenizer: Tokenizer = copy.deepcopy(self._encoder.backend_tokenizer)
        """For decoding, from any thread."""

    def history(
        self,
        messages: Sequence[Mapping[str, Any]],
        cache: Sequence[Mapping[str, Any]] = (),
        *,
        enable_thinking: bool | None = None,
    ) -> History:
        """The prompt for the assistant's next turn, with the operations in `cache` where they fire.

        They are spelled as in a request: `[{"after": 3, "drop": [1, 2], "reposition": True}]`. Dropping a message
        keeps the prompt's first token, which is the attention sink.
        """
        operations = read_operations({"cache": list(cache)}, len(messages))
        normal, ids = self._encode(messages, enable_thinking)
        spans, history = message_spans(ids, normal, self.tokenizer) if operations else [], History()
        for operation in operations:
            history = history.append(ids[len(history) : spans[operation["after"]][1]])
            for start, stop in (spans[index] for index in operation["drop"]):
                history = history.drop(range(max(start, 1), stop))
            history = history.repos() if operation["reposition"] else history
        return history.append(ids[len(history) :])

    def spans(self, messages: Sequence[Mapping[str, Any]]) -> list[range]:
        """The token indices that each message owns."""
        normal, ids = self._encode(messages, None)
        return [range(*span) for span in message_spans(ids, normal, self.tokenizer)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids))

    def _encode(
        self, messages: Sequence[Mapping[str, Any]], enable_thinking: bool | None
    ) -> tuple[list[Message], Int[np.ndarray, "token"]]:
        if not messages:
            raise InputError("messages is empty. Give at least one.", param="messages")
        normal = [
            normalise(message, f"messages[{index}]", self._source, self._control_tokens)
            for index, message in enumerate(messages)
        ]
        options = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        try:
            with self._encoding:
                ids = self._encoder.apply_chat_template(
                    normal,
                    add_generation_prompt=True,
                    sanitize_control_tokens=True,
                    return_dict=False,
                    **options,
                )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The chat template rejects these messages: {error}", param="messages") from error
        return normal, np.array(ids, np.int32)
