"""How far a quantized model is from its recorded logits."""

from tests.support.direct import load, logits_at, relative_error
from tests.support.files import recorded


def logit_error(folder, name, **settings):
    reference = recorded(name)
    tokens = reference["input_ids"].tolist()
    ends = [1, 2, *range(8, len(tokens) + 1, 8)]
    expected = reference["logits"][[end - 1 for end in ends]]
    return relative_error(logits_at(load(folder, **settings), tokens, ends), expected)
