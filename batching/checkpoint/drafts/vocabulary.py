"""A draft's vocabulary: whether it is the target's, and which part of it is worth scoring."""

import re
import unicodedata
from collections import defaultdict

from tokenizers import Tokenizer

from batching.errors import ModelError

_PADDING = re.compile(r"\[PAD\d+\]")  # llama.cpp fills a vocabulary up to the size of the embeddings
_ASCII = "ASCII"
_ASCII_WEIGHT = 1.5  # its tokens keep a larger share, as they serve code and many languages
_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # decoded from some of a character's bytes


def check_same_vocabulary(draft: Tokenizer, target: Tokenizer) -> None:
    """Only special tokens may differ, as they do between a base model and its chat model."""
    special = draft.get_added_tokens_decoder().keys() | target.get_added_tokens_decoder().keys()
    draft_tokens = _ordinary_tokens(draft, special)
    target_tokens = _ordinary_tokens(target, special)
    if draft_tokens == target_tokens:
        return
    token_id = min(token_id for token_id, _ in draft_tokens.items() ^ target_tokens.items())
    own, other = (
        repr(tokens[token_id]) if token_id in tokens else "missing" for tokens in (draft_tokens, target_tokens)
    )
    raise ModelError(f"Its vocabulary is another: token {token_id} is {own} there, and {other} in the model.")


def _ordinary_tokens(tokenizer: Tokenizer, special: set[int]) -> dict[int, str]:
    tokens = tokenizer.get_vocab(with_added_tokens=False).items()
    return {token_id: text for text, token_id in tokens if token_id not in special and not _PADDING.fullmatch(text)}


def likely_tokens(tokenizer: Tokenizer, vocab_size: int, count: int) -> list[int]:
    """The `count` tokens below `vocab_size` that a reply most likely holds, in order of their ids.

    A tokenizer numbers its tokens from common to rare, but often one script after another, and single characters last.
    So each such group keeps a share of its first ids. Special tokens and ASCII's characters always stay.
    """
    special = tokenizer.get_added_tokens_decoder().keys()
    texts = tokenizer.decode_batch([[token_id] for token_id in range(vocab_size)], skip_special_tokens=False)
    groups: dict[tuple[str, bool], list[int]] = defaultdict(list)
    rarity = [0.0] * vocab_size
    for token_id, text in enumerate(texts):
        if _PADDING.fullmatch(text) or tokenizer.id_to_token(token_id) is None:
            rarity[token_id] = 1.0
        elif token_id not in special and not (len(text) <= 1 and text.isascii()):
            groups[_script(text), len(text) == 1].append(token_id)
    for (script, _), group in groups.items():
        weight = _ASCII_WEIGHT if script == _ASCII else 1
        for rank, token_id in enumerate(group):
            rarity[token_id] = rank / (weight * len(group))
    return sorted(sorted(range(vocab_size), key=rarity.__getitem__)[:count])


def _script(text: str) -> str:
    """Of its first letter outside ASCII, such as CYRILLIC or CJK. Symbols count as one script."""
    if text.isascii():
        return _ASCII
    letters = (character for character in text if character.isalpha() and not character.isascii())
    return unicodedata.name(next(letters, _PARTIAL), "").partition(" ")[0]
