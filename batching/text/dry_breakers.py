"""The tokens at which DRY stops following a repeat."""

from weakref import WeakKeyDictionary

from batching.settings import Sampling
from batching.text.tokenizer import Tokenizer

_pieces: WeakKeyDictionary[Tokenizer, tuple[bytes, ...]] = WeakKeyDictionary()


def dry_breakers(sampling: Sampling, tokenizer: Tokenizer) -> frozenset[int]:
    """Those that hold a breaker; for one that no token holds, such as a name, the last of its tokens."""
    if not sampling.dry_multiplier:
        return frozenset()
    if tokenizer not in _pieces:
        _pieces[tokenizer] = tuple(map(tokenizer.piece, range(tokenizer.backend.get_vocab_size())))
    found: set[int] = set()
    for text in sampling.dry_sequence_breakers:
        last = {token for form in (text, " " + text) for token in tokenizer.encode(form)[-1:]}
        wanted = text.encode()
        found |= {token for token, piece in enumerate(_pieces[tokenizer]) if wanted in piece} or last
    return frozenset(found)
