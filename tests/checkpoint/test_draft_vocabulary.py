import pytest
from tokenizers import Tokenizer, decoders, models

from batching.checkpoint.drafts.vocabulary import check_same_vocabulary, likely_tokens
from batching.errors import ModelError


def tokenizer(texts, special=()):
    made = Tokenizer(models.WordLevel({text: token_id for token_id, text in enumerate(texts)}, texts[0]))
    made.decoder = decoders.Fuse()
    made.add_special_tokens(list(special))
    return made


def test_every_script_keeps_its_first_tokens_however_late_they_come():
    english, russian, chinese = ([f"{stem}{number}" for number in range(100)] for stem in ("word", "слово", "单词"))
    texts = [*english, *russian, *chinese, *"abc", *(f"[PAD{number}]" for number in range(20))]
    vocabulary = tokenizer(texts, ["<end>"])
    chosen = [vocabulary.id_to_token(token) for token in likely_tokens(vocabulary, len(texts) + 30, 39)]
    assert chosen == [*english[:15], *russian[:10], *chinese[:10], *"abc", "<end>"]


def test_only_special_tokens_and_padding_may_differ():
    check_same_vocabulary(tokenizer(["a", "b"], ["<x>"]), tokenizer(["a", "b", "<y>", "[PAD3]"], ["<y>"]))
    with pytest.raises(ModelError, match="token 1 is 'c' there, and 'b' in the model"):
        check_same_vocabulary(tokenizer(["a", "c", "b"]), tokenizer(["a", "b", "c"]))
    with pytest.raises(ModelError, match="token 2 is missing there, and 'c' in the model"):
        check_same_vocabulary(tokenizer(["a", "b"]), tokenizer(["a", "b", "c"]))
