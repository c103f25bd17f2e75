"""Which tokens of a ChatML prompt each message owns."""

import re
from bisect import bisect_left
from itertools import accumulate, pairwise, takewhile

import numpy as np
from jaxtyping import Int
from tokenizers import Tokenizer

from akvjax.cache.history import Span
from akvjax.chat.messages import Message
from akvjax.errors import InputError

_OPENING = "<|im_start|>"
_RESULT_END = "</tool_response>"
_HEADER_TOKENS = 12  # enough for any role and its line break


def message_spans(ids: Int[np.ndarray, "token"], messages: list[Message], tokenizer: Tokenizer) -> list[Span]:
    """Each message's header, body, end marker and separator. A preamble and the generation prompt belong to none.

    Only the template can write the token that opens a block, since it stays text inside a message. The blocks must
    line up with the messages, role for role, or the template is refused.
    """
    opening = tokenizer.token_to_id(_OPENING)
    starts = np.flatnonzero(ids == opening).tolist() if opening is not None else []
    headers = tokenizer.decode_batch([ids[start + 1 : start + _HEADER_TOKENS].tolist() for start in starts], False)
    roles = [header.partition("\n")[0] for header in headers]
    if roles[-1:] != ["assistant"]:
        raise _refusal("it does not write ChatML")
    blocks = list(zip(roles, pairwise(starts), strict=False))
    if blocks and roles[0] == "system" != messages[0]["role"]:
        del blocks[0]
    spans: list[Span] = []
    for role, (start, stop) in blocks:
        first = len(spans)
        remaining = (messages[index] for index in range(first, len(messages)))
        if role == "user" and (results := list(takewhile(_is_result, remaining))):
            cuts = _cuts(ids[start:stop].tolist(), results, tokenizer)
            spans += pairwise([start, *(start + cut for cut in cuts), stop])
        elif first < len(messages) and role == messages[first]["role"]:
            spans.append((start, stop))
        else:
            raise _refusal(f"it writes a {role!r:.40} block where message {first} should be")
    if len(spans) < len(messages):
        raise _refusal(f"it leaves out message {len(spans)}")
    return spans


def _is_result(message: Message) -> bool:
    return message["role"] == "tool"


def _cuts(block: list[int], results: list[Message], tokenizer: Tokenizer) -> list[int]:
    """Where each tool result but the first starts, in a block that merges them."""
    ends = [end.end() for end in re.finditer(f"{_RESULT_END}\n?", tokenizer.decode(block, False))]
    counts = list(accumulate(result["content"].count(_RESULT_END) + 1 for result in results))
    if counts[-1] != len(ends):
        raise _refusal(f"it does not close each tool result with {_RESULT_END}")
    return [  # a token that straddles two results goes with its first character
        bisect_left(range(len(block)), ends[count - 1], key=lambda n: len(tokenizer.decode(block[:n], False)))
        for count in counts[:-1]
    ]


def _refusal(reason: str) -> InputError:
    return InputError(
        f"Messages cannot be told apart in this model's chat template: {reason}. Send the request without cache "
        "operations, or use a model with a ChatML template.",
        param="cache",
    )
