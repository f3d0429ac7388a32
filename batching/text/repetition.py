"""Finds the point at which a reply has fallen into an exact cycle, which it would repeat until the context is full."""

from array import array
from collections.abc import Sequence

# A reply loops if it ends in so many tokens that are one cycle over and over. The longer window finds longer cycles.
WINDOWS = 3072, 12288
_MIN_ROUNDS = 3  # of the cycle, in a window
# Each window is looked at this often while the reply grows by its size, which makes the cost per token constant.
_CHECKS_PER_WINDOW = 6
CHECK_INTERVAL = WINDOWS[0] // _CHECKS_PER_WINDOW


def find_loop_end(tokens: Sequence[int], checked_count: int) -> int | None:
    """The length at which to end a reply that loops. Its first `checked_count` tokens have been looked at before."""
    next_check = checked_count - checked_count % CHECK_INTERVAL + CHECK_INTERVAL
    for length in range(next_check, len(tokens) + 1, CHECK_INTERVAL):
        for window in WINDOWS:
            is_due = length >= window and length % (window // _CHECKS_PER_WINDOW) == 0
            if is_due and _is_periodic(tokens[length - window : length]):
                return length
    return None


def _is_periodic(tokens: Sequence[int]) -> bool:
    """As bytes, the tokens can be searched in linear time. A cycle's length is where their start first comes again."""
    data = array("I", tokens).tobytes()
    longest_period = len(data) // _MIN_ROUNDS
    period = data.find(data[:-longest_period], 1)
    return period > 0 and data[period:] == data[:-period]
