"""The sampler in Triton. ops/reference/sampling.py says what it does.

Many programs summarize a row's logits, in one pass, and one then picks the token. For the filters (top-k, top-p, min-p
and top-a) it reads again only a *shortlist*: the groups of tokens whose top score is high enough to matter.
"""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference import sampling
from batching.ops.reference.sampling import SamplerState
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.types.step import NO_TOKEN

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, sampling.HASH_MULTIPLIERS)
_CONTROLS = tl.constexpr(len(sampling.SamplingControls._fields))
_IN_REPLY = tl.constexpr(sampling.IN_REPLY)
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_LOWEST = tl.constexpr(-1e30)
_SUMMARY = tl.constexpr(5)  # the numbers that summarize a block
_BLOCK = 4096
_GROUP = tl.constexpr(32)  # adjacent tokens


@jit
def _row(
    logits: tl.tensor,
    controls: tl.tensor,
    offsets: tl.tensor,
    seen: tl.tensor,
    index: tl.tensor,
    state_row: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tuple:
    """What `_scores` reads of one sequence, whose own `controls` are given."""
    adjusted = tl.load(controls + 8) != 0
    repetition = tl.load(controls + 5)
    return (
        logits + index * VOCABULARY,
        offsets + state_row * VOCABULARY,
        seen + state_row * VOCABULARY,
        adjusted,
        repetition,
    )


@jit
def _scores(row: tl.tuple, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """`row` describes one sequence; `top` and `scale` shift and scale its scores."""
    logits, offsets, seen, adjusted, repetition, top, scale = row
    live = tokens < VOCABULARY
    scores = tl.load(logits + tokens, live, -float("inf")).to(tl.float32)
    if adjusted:
        repeated = tl.where(scores > 0, scores / repetition, scores * repetition)
        scores = tl.where(tl.load(seen + tokens, live, 0) > 0, repeated, scores) + tl.load(offsets + tokens, live, 0.0)
    return (scores - top) * scale


@jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16 & 0xFFFF)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15 & 0x1FFFF)) * _SECOND_MULTIPLIER
    return x ^ (x >> 16 & 0xFFFF)


@jit
def _gumbel_noise(tokens: tl.tensor, rng: tl.tuple) -> tl.tensor:
    uniform = ((_hash(_hash(tokens + rng[0]) ^ rng[1]) & 0x7FFFFF).to(tl.float32) + 0.5) / (1 << 23)
    return -tl.log(-tl.log(uniform))


@jit
def _rng_state(seeds: tl.tensor, position: tl.tensor) -> tl.tuple:
    return tl.load(seeds), _hash(_hash(tl.load(seeds) + _hash(position)) ^ tl.load(seeds + 1))


@jit
def _highest(values: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The highest value, and the first token that has it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, tokens, 1 << 30))


@jit
def _listed_tokens(shortlist: tl.tuple, first: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Those of a block of groups, from the list's index `first` on. Past its end they are beyond the vocabulary."""
    groups, count = shortlist
    at = first + tl.arange(0, BLOCK // _GROUP)
    starts = tl.where(at < count, tl.load(groups + at, at < count, 0.0).to(tl.int32) * _GROUP, VOCABULARY)
    return tl.reshape(starts[:, None] + tl.arange(0, _GROUP)[None, :], (BLOCK,))


@jit
def _redraw(
    row: tl.tuple, shortlist: tl.tuple, floor: tl.tensor, rng: tl.tuple, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Among the scores from `floor` up."""
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    best_tokens = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, shortlist[1], BLOCK // _GROUP):
        tokens = _listed_tokens(shortlist, first, VOCABULARY, BLOCK)
        scores = _scores(row, tokens, VOCABULARY)
        scores = tl.where(scores >= floor, scores + _gumbel_noise(tokens, rng), -float("inf"))
        best_tokens = tl.where(scores > best, tokens, best_tokens)
        best = tl.maximum(scores, best)
    return _highest(best, best_tokens)[1]


@jit
def _stats_above(
    row: tl.tuple, shortlist: tl.tuple, pivot: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Of the listed scores above `pivot`: their count, their mass and the lowest. Then the highest of the others."""
    count = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    lowest = tl.zeros((BLOCK,), tl.float32)
    highest = tl.full((BLOCK,), _LOWEST, tl.float32)
    for first in range(0, shortlist[1], BLOCK // _GROUP):
        scores = _scores(row, _listed_tokens(shortlist, first, VOCABULARY, BLOCK), VOCABULARY)
        above = scores > pivot
        count += above.to(tl.int32)
        mass += tl.where(above, tl.exp(scores), 0.0)
        lowest = tl.minimum(lowest, tl.where(above, scores, 0.0))
        highest = tl.maximum(highest, tl.where(above, _LOWEST, scores))
    return tl.sum(count), tl.sum(mass), tl.min(lowest), tl.max(highest)


@jit
def _shortlist(
    row: tl.tuple, groups: tl.tensor, bound: tl.tensor, top_k: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Replaces the top scores in `groups` by a list of groups, which hold the `top_k` scores or all from `bound` up."""
    GROUPS: tl.constexpr = (VOCABULARY + _GROUP - 1) // _GROUP
    numbers = tl.arange(0, triton.next_power_of_2(GROUPS))
    tops = (tl.load(groups + numbers, numbers < GROUPS, -float("inf")) - row[5]) * row[6]
    if top_k > 0:
        # If k groups reach a bound, so do k scores. Raise it until the groups fit in one block, or it meets a tie.
        count = tl.sum((tops > _LOWEST).to(tl.int32))
        bound = tl.min(tl.where(tops > _LOWEST, tops, 0.0))
        ceiling = tl.zeros((), tl.float32)
        while (count > tl.maximum(top_k, BLOCK // _GROUP)) & (bound < ceiling):
            pivot = (bound + ceiling) / 2
            above = tops > tl.where(pivot < ceiling, pivot, bound)
            reached = tl.sum(above.to(tl.int32))
            if reached >= top_k:
                count = reached
                bound = tl.min(tl.where(above, tops, 0.0))
            else:
                ceiling = tl.max(tl.where(above, _LOWEST, tops))
    listed = (tops >= bound).to(tl.int32)
    at = tl.cumsum(listed) - 1
    tl.debug_barrier()  # every warp has read the tops
    tl.store(groups + at, numbers, listed == 1)
    tl.debug_barrier()  # and now sees the list
    return groups, tl.sum(listed)


@jit
def _least_score(controls: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The lowest that min-p and top-a keep."""
    least = tl.maximum(tl.load(controls + 3), tl.load(controls + 4) / total)
    return tl.where(least > 0, tl.minimum(tl.log(tl.maximum(least, 1e-37)), 0.0), _LOWEST)


@jit
def _apply_filters(
    row: tl.tuple,
    groups: tl.tensor,
    controls: tl.tensor,
    rng: tl.tuple,
    token: tl.tensor,
    total: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`token` was drawn from all scores, whose mass is `total`. It stands if the filters keep it."""
    top_k = tl.load(controls + 1)
    top_p = tl.load(controls + 2)
    drawn = _scores(row, token, VOCABULARY)
    least = _least_score(controls, total)
    if (top_k > 0) | (top_p < 1) | (drawn < least):
        # Without top-k, whatever replaces the draw scores higher than it.
        shortlist = _shortlist(row, groups, tl.maximum(drawn, least), top_k, VOCABULARY, BLOCK)
        floor = tl.full((), _LOWEST, tl.float32)
        if top_k > 0:
            _, total, floor, _ = _stats_above(row, shortlist, floor, VOCABULARY, BLOCK)

        # Bisect for the k-th score, from floor to ceiling. Both snap to real scores, so ties end the search.
        ceiling = tl.zeros((), tl.float32)
        while (top_k > 0) & (floor < ceiling):
            pivot = (floor + ceiling) / 2
            pivot = tl.where(pivot < ceiling, pivot, floor)
            count, mass, lowest, highest = _stats_above(row, shortlist, pivot, VOCABULARY, BLOCK)
            floor = tl.where(count >= top_k, lowest, floor)
            total = tl.where(count >= top_k, mass, total)
            ceiling = tl.where(count == top_k, lowest, tl.where(count < top_k, highest, ceiling))
        floor = tl.maximum(floor, _least_score(controls, total))

        unsettled = tl.full((), 1, tl.int1)
        while unsettled:
            if _scores(row, token, VOCABULARY) < floor:
                token = _redraw(row, shortlist, floor, rng, VOCABULARY, BLOCK)
            unsettled = top_p < 1
            if unsettled:
                drawn = _scores(row, token, VOCABULARY)
                count, mass, floor, highest = _stats_above(row, shortlist, drawn, VOCABULARY, BLOCK)
                unsettled = (count > 0) & (mass >= top_p * total)
    return token


@jit
def summarize_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    controls: tl.tensor,
    seeds: tl.tensor,
    offsets: tl.tensor,
    seen: tl.tensor,
    summaries: tl.tensor,
    groups: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Of a block of a row: the top score and its token; and, relative to it, the best draw, its token and the mass.

    `groups` gets the top score of each group.
    """
    index = tl.program_id(0).to(tl.int64)
    state_row = tl.load(rows + index).to(tl.int64)
    if state_row < 0:
        return
    controls += state_row * _CONTROLS
    summaries += (index * tl.num_programs(1) + tl.program_id(1)) * _SUMMARY
    logits, offsets, seen, adjusted, repetition = _row(logits, controls, offsets, seen, index, state_row, VOCABULARY)
    temperature = tl.load(controls)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = _scores((logits, offsets, seen, adjusted, repetition, 0.0, 1.0), tokens, VOCABULARY)
    top, token = _highest(tl.where(scores == scores, scores, float("inf")), tokens)  # NaN must not go unnoticed
    tl.store(summaries, top)
    tl.store(summaries + 1, token)
    if temperature > 0:
        GROUPS: tl.constexpr = (VOCABULARY + _GROUP - 1) // _GROUP
        numbers = tl.program_id(1) * (BLOCK // _GROUP) + tl.arange(0, BLOCK // _GROUP)
        tops = tl.max(tl.reshape(scores, (BLOCK // _GROUP, _GROUP)), 1)
        tl.store(groups + index * GROUPS + numbers, tops, numbers < GROUPS)
        scores = (scores - tl.maximum(top, _LOWEST)) * (1 / temperature)
        draw, token = _highest(
            scores + _gumbel_noise(tokens, _rng_state(seeds + 2 * state_row, tl.load(positions + index))), tokens
        )
        tl.store(summaries + 2, draw)
        tl.store(summaries + 3, token)
        tl.store(summaries + 4, tl.sum(tl.exp(scores)))


@jit
def sample_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    controls: tl.tensor,
    seeds: tl.tensor,
    offsets: tl.tensor,
    seen: tl.tensor,
    summaries: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    tokens_width: int,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    state_row = tl.load(rows + index).to(tl.int64)
    if state_row < 0:
        return
    controls += state_row * _CONTROLS
    logits, offsets, seen, adjusted, repetition = _row(logits, controls, offsets, seen, index, state_row, VOCABULARY)
    temperature = tl.load(controls)
    position = tl.load(positions + index)

    BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    live = blocks < BLOCKS
    summaries = summaries + (index * BLOCKS + blocks) * _SUMMARY
    tops = tl.load(summaries, live, -float("inf"))
    top, token = _highest(tops, tl.load(summaries + 1, live, 0.0).to(tl.int32))
    if tl.abs(top) == float("inf"):
        tl.store(out + index, _NO_TOKEN)
        return
    if temperature > 0:
        below_top = (tops - top) * (1 / temperature)
        _, token = _highest(
            below_top + tl.load(summaries + 2, live, 0.0), tl.load(summaries + 3, live, 0.0).to(tl.int32)
        )
        total = tl.sum(tl.exp(below_top) * tl.load(summaries + 4, live, 0.0))
        row = logits, offsets, seen, adjusted, repetition, top, 1 / temperature
        groups += index * ((VOCABULARY + _GROUP - 1) // _GROUP)
        token = _apply_filters(
            row, groups, controls, _rng_state(seeds + 2 * state_row, position), token, total, VOCABULARY, BLOCK
        )
    tl.store(out + index, token)
    tl.store(tokens + state_row * tokens_width + position, token)
    if adjusted:
        is_new = tl.load(seen + token) != _IN_REPLY
        offset = tl.load(offsets + token) - tl.load(controls + 7) - tl.where(is_new, tl.load(controls + 6), 0.0)
        tl.debug_barrier()  # a slower warp may still be reading this token's score
        tl.store(offsets + token, offset)
        tl.store(seen + token, _IN_REPLY)


def sample(logits: Tensor, rows: Tensor, positions: Tensor, state: SamplerState, out: Tensor) -> None:
    sequences, vocabulary = logits.shape
    block = min(_BLOCK, triton.next_power_of_2(max(vocabulary, _GROUP.value)))
    # Without fusion every pass rounds a score alike, which the comparisons between passes rely on.
    options = {"VOCABULARY": vocabulary, "BLOCK": block, "enable_fp_fusion": False}
    grid = sequences, triton.cdiv(vocabulary, block)
    summaries = state.controls.new_empty(*grid, _SUMMARY.value)
    groups = state.controls.new_empty(sequences, triton.cdiv(vocabulary, _GROUP.value))
    inputs = logits, rows, positions
    shared = state.controls, state.seeds, state.offsets, state.seen, summaries, groups
    launch(summarize_kernel, grid, *inputs, *shared, **options, num_warps=8)
    tokens_width = state.tokens.shape[1]
    launch(sample_kernel, (sequences,), *inputs, state.tokens, *shared, out, tokens_width, **options, num_warps=16)
