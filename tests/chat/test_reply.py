import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from akvjax.chat.reply import Reply, Vocabulary

PIECES = st.lists(st.sampled_from([" the", " quick", "t", "he", " ", "海", "🦊"]), max_size=12).map("".join)


@pytest.fixture(scope="module")
def tokenizer(template):
    return template.tokenizer


@given(text=PIECES, stop=PIECES, cut=st.integers(1, 5))
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
def test_the_pieces_join_to_the_text_before_the_stop(tokenizer, text, stop, cut):
    stop = stop[1 : 1 + cut]
    reply, pieces = Reply(Vocabulary(tokenizer, (), {}), [stop]), []
    for token in tokenizer.encode(text).ids:
        pieces.append(reply.push(token))
        if reply.stopped:
            break
    assert "".join([*pieces, reply.finish()]) == (text.partition(stop)[0] if stop else text)
    assert reply.stopped == bool(stop and stop in text)


def test_a_character_cut_short_by_the_token_limit_is_not_lost(tokenizer):
    reply = Reply(Vocabulary(tokenizer, (), {}))
    assert "".join(map(reply.push, tokenizer.encode("a🦊").ids[:-1])) + reply.finish() == "a\ufffd"


def test_a_reply_that_continues_a_text_keeps_its_first_space():
    tokenizer = Tokenizer(models.WordLevel({"▁once": 0, "▁upon": 1}))
    tokenizer.decoder = decoders.Metaspace()
    for context, expected in ([], "upon once"), ([0], " upon once"):
        reply = Reply(Vocabulary(tokenizer, (), {}), context=context)
        assert reply.push(1) + reply.push(0) + reply.finish() == expected
