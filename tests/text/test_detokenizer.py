import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from batching.checkpoint.source import open_source
from batching.text.detokenizer import Detokenizer
from batching.text.stop_strings import StopFilter
from batching.text.tokenizer import Tokenizer
from batching.types.request import Delta, Logprobs
from tests.support.files import TINY

BYTE_LEVEL = Tokenizer(open_source(TINY))


@pytest.fixture(scope="module")
def llama_style(tmp_path_factory):
    """Spaces are ▁, the first is dropped, and unknown characters fall back to bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("tokenizer")
    made.save(str(folder / "tokenizer.json"))
    return Tokenizer(open_source(folder))


def decode(tokenizer, tokens, size, stops=(), mid_text=False):
    detokenizer, texts, scored = Detokenizer(tokenizer, stops, mid_text=mid_text), [], []
    for start in range(0, len(tokens), size):
        part = tuple(tokens[start : start + size])
        finish = "length" if start + size >= len(tokens) else None
        text, more = detokenizer.feed(Delta(part, (Logprobs(-1.0, ()),) * len(part), 0, finish))
        texts.append(text)
        scored += more
        if detokenizer.finish:
            break
    return "".join(texts), detokenizer.finish, detokenizer.token_count, scored


@given(
    st.text("ab", max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    st.integers(1, 12),
)
@example("aba", ["aba", "b"], 3)
def test_text_ends_before_the_first_whole_stop_string_however_it_is_split(text, stops, size):
    stop_filter, sent = StopFilter(stops), ""
    for start in range(0, len(text), size):
        if not stop_filter.matched:
            sent += stop_filter.feed(text[start : start + size])
    written = next((text[:end] for end in range(len(text)) if text[:end].endswith(tuple(stops))), text)
    stop = max(filter(written.endswith, stops), key=len, default=None)
    assert (sent + stop_filter.release(), stop_filter.matched) == (written.removesuffix(stop or ""), stop)


@given(
    st.text("aé 👋こ\n", min_size=1, max_size=20),
    st.lists(st.text("aé 👋", min_size=1, max_size=3), max_size=3),
    st.integers(2, 9),
)
def test_throttling_changes_nothing(text, stops, size):
    tokens = BYTE_LEVEL.encode(text)
    found = decode(BYTE_LEVEL, tokens, 1, stops)
    assert found == decode(BYTE_LEVEL, tokens, size, stops)
    assert text.startswith(found[0]) and not any(stop in found[0] for stop in stops)
    assert (found[0] == text) == (found[1] == "length")


@given(
    st.lists(st.sampled_from(["a", ">", "é", "\n", "<|im_start|>"]), min_size=1, max_size=9).map("".join),
    st.lists(st.sampled_from(["\n<|im_start|>", "<|im_start|>a", ">>", "start", "é\n"]), max_size=3),
    st.integers(2, 9),
)
@example("a<|im_start|>a", ["\n<|im_start|>", ">>"], 9)
def test_a_special_token_that_stop_strings_look_for_is_never_shown(text, stops, size):
    tokens = BYTE_LEVEL.encode(text)
    found = decode(BYTE_LEVEL, tokens, 1, stops)
    assert found == decode(BYTE_LEVEL, tokens, size, stops) and "<" not in found[0]
    assert found[1] == "stop" or not any(stop in text for stop in stops if "<" in stop)


def test_a_reply_cut_inside_a_character_ends_before_it():
    assert decode(BYTE_LEVEL, BYTE_LEVEL.encode("hi 👋")[:-1], 1)[0] == "hi "


def test_logprobs_do_not_give_away_the_stop_string():
    text, _, _, scored = decode(BYTE_LEVEL, BYTE_LEVEL.encode("one\nEND"), 1, ["\nEND"])
    assert b"".join(each.chosen.piece for each in scored).decode() == text == "one"


def test_a_completion_keeps_its_leading_space(llama_style):
    tokens = llama_style.encode("a b👋")
    assert decode(llama_style, tokens, 1)[0] == "a b👋"
    text, _, _, scored = decode(llama_style, tokens, 1, mid_text=True)
    assert b"".join(each.chosen.piece for each in scored).decode() == text == " a b👋"


@given(st.lists(st.sampled_from([0, 1, 3, 4 + 0x41, 4 + 0xC3, 4 + 0xA9, 4 + 0xF0, 4 + 0x80]), min_size=1, max_size=12))
def test_stray_bytes_never_raise_or_lose_the_words_around_them(llama_style, tokens):
    text = decode(llama_style, tokens, 1, mid_text=True)[0]
    assert text.count("a") == tokens.count(1) + tokens.count(3)
