"""Finds the tokens at which the DRY sampler stops following a repetition."""

from weakref import WeakKeyDictionary

from batching.settings import Sampling
from batching.text.tokenizer import Tokenizer

_pieces: WeakKeyDictionary[Tokenizer, tuple[bytes, ...]] = WeakKeyDictionary()  # by token id


def dry_breakers(sampling: Sampling, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that hold a sequence breaker. For one that no token holds, such as a name, its last token."""
    if tokenizer not in _pieces:
        _pieces[tokenizer] = tuple(map(tokenizer.piece, range(tokenizer.backend.get_vocab_size())))
    breakers: set[int] = set()
    for text in sampling.dry_sequence_breakers:
        last_tokens = tokenizer.encode(text)[-1:] + tokenizer.encode(" " + text)[-1:]
        encoded = text.encode()
        holders = [token for token, piece in enumerate(_pieces[tokenizer]) if encoded in piece]
        breakers.update(holders or last_tokens)
    return frozenset(breakers)
