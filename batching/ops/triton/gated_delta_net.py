"""The Triton kernels of a Gated DeltaNet. ops/reference/gated_delta_net.py says what they do."""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference.gated_delta_net import Decay, DraftJournal
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_CHANNELS = 128
_CONV_TOKENS = 16
_CHUNK_TOKENS = 32
_COLUMNS = 32
_ACCEPTED_CHANNELS = 1024
_ACCEPTED_COLUMNS = 64
ALL_TOKENS = 1 << 30


@jit
def read_span(spans: tl.tensor) -> tl.tuple:
    at = spans + 5 * tl.program_id(0)
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2).to(tl.int64), tl.load(at + 3), tl.load(at + 4)


@jit
def convolve_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    recent: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    journal_inputs: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """All of one sequence's tokens, so that no other program reads the recent inputs that this one replaces."""
    first, count, slot, position, draft_count = read_span(spans)
    if count == 0:
        return
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = channels < CHANNELS
    x += first * STRIDE
    recent += (slot + 1) * KEPT * CHANNELS  # so that token -1 is the last one kept
    for start in range(0, count + draft_count, TOKENS):
        tokens = start + tl.arange(0, TOKENS)[:, None]
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, live, 0.0)
        inside = live & (tokens < count + draft_count)
        for tap in tl.static_range(KEPT + 1):
            inputs = _inputs(x, recent, tokens + (tap - KEPT), channels, inside, position, STRIDE, CHANNELS)
            # A fused multiply-add by name, so that a token rounds alike at every place in the tile.
            total = tl.fma(inputs.to(tl.float32), tl.load(weight + tap * CHANNELS + channels, live, 0.0), total)
        at = (first + tokens) * CHANNELS + channels
        tl.store(out + at, total * tl.sigmoid(total) if SILU else total, inside)
        if journal_inputs is not None:
            tl.store(journal_inputs + at, inputs, inside & (tokens >= count))
    _keep_inputs(x, recent, count, channels, position, STRIDE, CHANNELS, KEPT)


@jit
def _keep_inputs(
    x: tl.tensor,
    recent: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    position: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """The recent inputs move on by `count` tokens of `x`."""
    live = channels < CHANNELS
    back = tl.arange(0, triton.next_power_of_2(KEPT))[:, None] - KEPT
    last = _inputs(x, recent, count + back, channels, live & (back < 0), position, STRIDE, CHANNELS)
    tl.debug_barrier()
    tl.store(recent + back * CHANNELS + channels, last, live & (back < 0))


@jit
def _inputs(
    x: tl.tensor,
    recent: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    earlier = tl.load(recent + tokens * CHANNELS + channels, live & (tokens < 0) & (tokens >= -position), 0.0)
    return tl.where(tokens < 0, earlier, tl.load(x + tokens * STRIDE + channels, live & (tokens >= 0), 0.0))


@jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@jit
def _read_tokens(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """This head's unit queries, keys and their inverse lengths, values, betas and log decays.

    A token that is not live changes no state.
    """
    KEY_HEADS: tl.constexpr = SHAPE[0]
    KEY_DIM: tl.constexpr = SHAPE[1]
    HEADS: tl.constexpr = SHAPE[2]
    DIM: tl.constexpr = SHAPE[3]
    head = tl.program_id(1)
    dims = tl.arange(0, triton.next_power_of_2(max(KEY_DIM, 16)))[None, :]
    row = qkv + tokens[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * DIM)
    qk = row + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    inside = live[:, None] & (dims < KEY_DIM)
    q = tl.load(qk, inside, 0.0).to(tl.float32)
    k = tl.load(qk + KEY_HEADS * KEY_DIM, inside, 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * KEY_DIM)[:, None]
    k_scale = tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
    v = tl.load(row + 2 * KEY_HEADS * KEY_DIM + head * DIM + columns, live[:, None] & (columns < DIM), 0.0)

    gates += tokens * 2 * HEADS + head
    beta = tl.sigmoid(tl.load(gates, live, 0.0).to(tl.float32))
    decay_input = tl.load(gates + HEADS, live, 0.0).to(tl.float32) + tl.load(biases + head)
    return q, k, k_scale, v.to(tl.float32), beta, tl.where(live, tl.load(rates + head) * softplus(decay_input), 0.0)


@jit
def state_at(states: tl.tensor, slot: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    dims = tl.arange(0, triton.next_power_of_2(max(SHAPE[1], 16)))[:, None]
    at = states + ((slot * SHAPE[2] + tl.program_id(1)) * SHAPE[1] + dims) * SHAPE[3] + columns
    return at, (dims < SHAPE[1]) & (columns < SHAPE[3])


@jit
def delta_step_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    journal_keys: tl.tensor,
    journal_updates: tl.tensor,
    journal_decays: tl.tensor,
    most_tokens: int,  # a sequence with more tokens is left to the other kernel
    SHAPE: tl.constexpr,  # key heads, key_dim, value heads, value_dim
    COLUMNS: tl.constexpr,
) -> None:
    """A sequence's tokens one by one, one value head, and some columns of its state."""
    first, count, slot, position, draft_count = read_span(spans)
    if (count == 0) | (count > most_tokens):
        return
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = state_at(states, slot, columns, SHAPE)
    state = tl.where(position > 0, tl.load(at, inside, 0.0), 0.0)
    for index in range(count + draft_count):
        tokens = first + index + tl.arange(0, 1)
        q, k, k_scale, v, beta, log_decay = _read_tokens(qkv, gates, rates, biases, tokens, tokens >= 0, columns, SHAPE)
        decay = tl.exp(log_decay)
        state *= decay[:, None]
        update = (v - k_scale * tl.sum(tl.trans(k) * state, 0)[None, :]) * (beta[:, None] * k_scale)
        state = tl.fma(tl.trans(k), update, state)  # as `accept_steps_kernel` rounds it
        if index == count - 1:
            tl.store(at, state, inside)
        to = out + ((first + index) * SHAPE[2] + tl.program_id(1)) * SHAPE[3] + columns
        tl.store(to, tl.sum(tl.trans(q) * state, 0)[None, :], columns < SHAPE[3])
        if journal_keys is not None:
            journal = journal_keys, journal_updates, journal_decays
            note_step(journal, first + index, index >= count, k, update, decay, columns, SHAPE)


@jit
def note_step(
    journal: tl.tuple,
    token: tl.tensor,
    is_draft: tl.tensor,
    key: tl.tensor,  # [1, key_dim]
    update: tl.tensor,  # [1, columns]
    decay: tl.tensor,  # [1]
    columns: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Of the programs that share a key or a decay, the first writes it."""
    if is_draft:
        keys, updates, decays = journal
        head = tl.program_id(1)
        tl.store(updates + (token * SHAPE[2] + head) * SHAPE[3] + columns, update, columns < SHAPE[3])
        if tl.program_id(2) == 0:
            tl.store(decays + token * SHAPE[2] + head + tl.arange(0, 1), decay)
            GROUP: tl.constexpr = SHAPE[2] // SHAPE[0]
            if head % GROUP == 0:
                dims = tl.arange(0, key.shape[1])[None, :]
                tl.store(keys + (token * SHAPE[0] + head // GROUP) * SHAPE[1] + dims, key, dims < SHAPE[1])


@jit
def accept_inputs_kernel(
    recent: tl.tensor,
    journal_inputs: tl.tensor,
    spans: tl.tensor,
    accepted: tl.tensor,
    slots: int,
    journal_tokens: int,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One sequence, some channels, and one layer."""
    first, count, slot, _, draft_count = read_span(spans)
    standing = tl.minimum(tl.load(accepted + tl.program_id(0)), draft_count)
    if standing <= 0:
        return
    layer = tl.program_id(2).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = journal_inputs + (layer * journal_tokens + first + count) * CHANNELS
    recent += (layer * slots + slot + 1) * KEPT * CHANNELS
    _keep_inputs(x, recent, standing, channels, KEPT, CHANNELS, CHANNELS, KEPT)


@jit
def accept_steps_kernel(
    states: tl.tensor,
    journal_keys: tl.tensor,
    journal_updates: tl.tensor,
    journal_decays: tl.tensor,
    spans: tl.tensor,
    accepted: tl.tensor,
    slots: int,
    journal_tokens: int,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One sequence, one value head, and some columns of its state in one layer."""
    first, count, slot, _, draft_count = read_span(spans)
    standing = tl.minimum(tl.load(accepted + tl.program_id(0)), draft_count)
    if standing <= 0:
        return
    BLOCKS: tl.constexpr = (SHAPE[3] + COLUMNS - 1) // COLUMNS
    head = tl.program_id(1)
    layer = (tl.program_id(2) // BLOCKS).to(tl.int64)
    columns = tl.program_id(2) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = state_at(states, layer * slots + slot, columns, SHAPE)
    dims = tl.arange(0, at.shape[0])[:, None]
    state = tl.load(at, inside, 0.0)
    for index in range(standing):
        token = layer * journal_tokens + first + count + index
        key_head = token * SHAPE[0] + head // (SHAPE[2] // SHAPE[0])
        key = tl.load(journal_keys + key_head * SHAPE[1] + dims, dims < SHAPE[1], 0.0)
        update = tl.load(journal_updates + (token * SHAPE[2] + head) * SHAPE[3] + columns, columns < SHAPE[3], 0.0)
        state = tl.fma(key, update, state * tl.load(journal_decays + token * SHAPE[2] + head))
    tl.store(at, state, inside)


@jit
def _invert(above: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of one plus the strictly upper part of `above`, in diagonal blocks that double.

    A power series would take as few matmuls, but loses all precision where keys repeat.
    """
    i = tl.arange(0, above.shape[0])[:, None]
    j = tl.arange(0, above.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j == 1) & (i < j), -above, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(((i ^ j) >> level == 1) & (i < j), above, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@jit
def delta_chunk_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """A prefill chunk, 2 ** LEVELS tokens at a time.

    It is the reference's arithmetic transposed: the warps then split the state among them, and it stays in registers.
    """
    first, count, slot, position, _ = read_span(spans)
    if count < 2:
        return
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    members = tl.arange(0, 1 << LEVELS)
    at, inside = state_at(states, slot, columns, SHAPE)
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    at = tl.trans(at)
    inside = tl.trans(inside)
    state = tl.where(position > 0, tl.load(at, inside, 0.0), 0.0)
    for start in range(0, count, 1 << LEVELS):
        tokens = first + start + members
        live = start + members < count
        q, k, k_scale, v, beta, log_decay = _read_tokens(qkv, gates, rates, biases, tokens, live, columns, SHAPE)
        q = tl.trans(q.to(DTYPE))
        k = (k * k_scale).to(DTYPE)
        cumulative = tl.cumsum(log_decay, 0)
        chunk_log_decay = tl.sum(log_decay, 0)
        decay_between = tl.exp(tl.minimum(cumulative[None, :] - cumulative[:, None], 0.0))
        decay_between = tl.where(members[:, None] <= members[None, :], decay_between, 0.0)
        inverse = _invert(beta[None, :] * decay_between * tl.dot(k, tl.trans(k)), LEVELS)
        decay = tl.exp(cumulative)[None, :]
        before = state.to(DTYPE)
        updates = tl.dot(beta[None, :] * (tl.trans(v) - decay * tl.dot(before, tl.trans(k))), inverse)
        result = tl.dot(updates.to(DTYPE), (decay_between * tl.dot(k, q)).to(DTYPE), decay * tl.dot(before, q))
        to = out + (tokens[:, None] * SHAPE[2] + tl.program_id(1)) * SHAPE[3] + columns
        tl.store(to, tl.trans(result), live[:, None] & (columns < SHAPE[3]))
        decayed_updates = updates * tl.exp(tl.minimum(chunk_log_decay - cumulative, 0.0))[None, :]
        state = tl.dot(decayed_updates.to(DTYPE), k, state * tl.exp(chunk_log_decay))
    tl.store(at, state, inside)


def convolve(
    x: Tensor,
    weight: Tensor,
    recent: Tensor,
    spans: Tensor,
    journal: DraftJournal | None = None,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    _, kept, channels = recent.shape
    out = x.new_empty(x.shape)
    launch(
        convolve_kernel,
        (len(spans), triton.cdiv(channels, _CHANNELS)),
        x,
        weight,
        bias,
        recent,
        spans,
        out,
        journal.inputs if journal else None,
        STRIDE=x.stride(0),
        CHANNELS=channels,
        KEPT=kept,
        BLOCK=_CHANNELS,
        TOKENS=_CONV_TOKENS,
        SILU=silu,
    )
    return out


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    decay: Decay,
    states: Tensor,
    spans: Tensor,
    has_prefill: bool,
    journal: DraftJournal | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """The chunked kernel rounds by where a chunk starts, so a `batch_invariant` prefill goes token by token."""
    _, heads, key_dim, value_dim = states.shape
    key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    out = qkv.new_empty(len(qkv), heads * value_dim)
    grid = len(spans), heads, triton.cdiv(value_dim, _COLUMNS)
    args = qkv, gates, *decay, states, spans, out
    shape = key_heads, key_dim, heads, value_dim
    journal_args = (journal.keys, journal.updates, journal.decays) if journal else (None, None, None)
    in_chunks = has_prefill and not batch_invariant
    most_tokens = 1 if in_chunks else ALL_TOKENS
    launch(delta_step_kernel, grid, *args, *journal_args, most_tokens, SHAPE=shape, COLUMNS=_COLUMNS)
    if in_chunks:
        levels = _CHUNK_TOKENS.bit_length() - 1
        launch(delta_chunk_kernel, grid, *args, SHAPE=shape, COLUMNS=_COLUMNS, LEVELS=levels, num_stages=1)
    return out


def accept_drafts(recent: Tensor, states: Tensor, journal: DraftJournal, spans: Tensor, accepted: Tensor) -> None:
    layers, slots, kept, channels = recent.shape
    _, _, heads, key_dim, value_dim = states.shape
    _, journal_tokens, key_heads, _ = journal.keys.shape
    shared = spans, accepted, slots, journal_tokens
    launch(
        accept_inputs_kernel,
        (len(spans), triton.cdiv(channels, _ACCEPTED_CHANNELS), layers),
        recent,
        journal.inputs,
        *shared,
        CHANNELS=channels,
        KEPT=kept,
        BLOCK=_ACCEPTED_CHANNELS,
    )
    if not heads:  # a block that only convolves
        return
    launch(
        accept_steps_kernel,
        (len(spans), heads, layers * triton.cdiv(value_dim, _ACCEPTED_COLUMNS)),
        states,
        journal.keys,
        journal.updates,
        journal.decays,
        *shared,
        SHAPE=(key_heads, key_dim, heads, value_dim),
        COLUMNS=_ACCEPTED_COLUMNS,
    )
