"""Pictures, and the check of a reply to them against transformers."""

from tests.support.images import distance
from tests.support.vision import picture

WIDE, TALL, OTHER = picture(0), picture(1, 24, 64), picture(2)
QUESTION = "What does it show? Say all that you see in it, from the left to the right."


def checked(bench, reference, *prompts, **options):
    results = bench.run(*prompts, **options)
    for parts, (sequence, reply, tops) in zip(prompts, results, strict=True):
        assert list(sequence.request.prompt) == reference.prepare(parts)[0]
        assert distance(tops, reference.logprobs(parts, reply)) < 1e-3
    return [sequence for sequence, _, _ in results]
