"""The Triton kernels of Mamba2. ops/reference/mamba2.py says what they do."""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference.gated_delta_net import DraftJournal
from batching.ops.reference.mamba2 import StateSpace
from batching.ops.triton.gated_delta_net import ALL_TOKENS, note_step, read_span, softplus, state_at
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_CHUNK_TOKENS = 32
_COLUMNS = 32


@jit
def _read_tokens(
    xbc: tl.tensor,
    dt: tl.tensor,
    biases: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    SHAPE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
) -> tl.tuple:
    """This head's x, B, C and time steps. A token that is not live takes no time, and so changes no state."""
    GROUPS: tl.constexpr = SHAPE[0]
    STATE_DIM: tl.constexpr = SHAPE[1]
    HEADS: tl.constexpr = SHAPE[2]
    DIM: tl.constexpr = SHAPE[3]
    head = tl.program_id(1)
    dims = tl.arange(0, triton.next_power_of_2(max(STATE_DIM, 16)))[None, :]
    row = xbc + tokens[:, None] * (HEADS * DIM + 2 * GROUPS * STATE_DIM)
    x = tl.load(row + head * DIM + columns, live[:, None] & (columns < DIM), 0.0)
    bc = row + HEADS * DIM + head // (HEADS // GROUPS) * STATE_DIM + dims
    inside = live[:, None] & (dims < STATE_DIM)
    b = tl.load(bc, inside, 0.0)
    c = tl.load(bc + GROUPS * STATE_DIM, inside, 0.0)
    steps = softplus(tl.load(dt + tokens * DT_STRIDE + head, live, 0.0).to(tl.float32) + tl.load(biases + head))
    return x, b, c, tl.where(live, steps, 0.0)


@jit
def scan_step_kernel(
    xbc: tl.tensor,
    dt: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    journal_keys: tl.tensor,
    journal_updates: tl.tensor,
    journal_decays: tl.tensor,
    most_tokens: int,  # a sequence with more tokens is left to the other kernel
    SHAPE: tl.constexpr,  # groups, state_dim, heads, head_dim
    DT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A sequence's tokens one by one, one head, and some columns of its state."""
    first, count, slot, position, draft_count = read_span(spans)
    if (count == 0) | (count > most_tokens):
        return
    head = tl.program_id(1)
    rate = tl.load(rates + head)
    skip = tl.load(skips + head)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = state_at(states, slot, columns, SHAPE)
    state = tl.where(position > 0, tl.load(at, inside, 0.0), 0.0)
    for index in range(count + draft_count):
        tokens = first + index + tl.arange(0, 1)
        x, b, c, step = _read_tokens(xbc, dt, biases, tokens, tokens >= 0, columns, SHAPE, DT_STRIDE)
        key = b.to(tl.float32)
        decay = tl.exp(step * rate)
        update = step[:, None] * x
        state = tl.fma(tl.trans(key), update, state * decay[:, None])  # as `accept_steps_kernel` rounds it
        if index == count - 1:
            tl.store(at, state, inside)
        result = tl.sum(tl.trans(c) * state, 0)[None, :] + skip * x
        tl.store(out + ((first + index) * SHAPE[2] + head) * SHAPE[3] + columns, result, columns < SHAPE[3])
        if journal_keys is not None:
            journal = journal_keys, journal_updates, journal_decays
            note_step(journal, first + index, index >= count, key, update, decay, columns, SHAPE)


@jit
def scan_chunk_kernel(
    xbc: tl.tensor,
    dt: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A prefill chunk, TOKENS at a time: they attend to each other, and to the state that came before them."""
    first, count, slot, position, _ = read_span(spans)
    if count < 2:
        return
    DTYPE: tl.constexpr = xbc.dtype.element_ty
    head = tl.program_id(1)
    rate = tl.load(rates + head)
    skip = tl.load(skips + head)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    members = tl.arange(0, TOKENS)
    at, inside = state_at(states, slot, columns, SHAPE)
    state = tl.where(position > 0, tl.load(at, inside, 0.0), 0.0)
    for start in range(0, count, TOKENS):
        tokens = first + start + members
        live = start + members < count
        x, b, c, steps = _read_tokens(xbc, dt, biases, tokens, live, columns, SHAPE, DT_STRIDE)
        cumulative = tl.cumsum(steps * rate, 0)
        chunk_log_decay = tl.sum(steps * rate, 0)
        decay_between = tl.exp(tl.minimum(cumulative[:, None] - cumulative[None, :], 0.0))
        weights = tl.where(members[:, None] >= members[None, :], decay_between * steps[None, :], 0.0)
        from_state = tl.exp(cumulative)[:, None] * tl.dot(c, state.to(DTYPE))
        result = tl.dot((weights * tl.dot(c, tl.trans(b))).to(DTYPE), x, from_state + skip * x)
        to = out + (tokens[:, None] * SHAPE[2] + head) * SHAPE[3] + columns
        tl.store(to, result, live[:, None] & (columns < SHAPE[3]))
        decayed_updates = x * (steps * tl.exp(tl.minimum(chunk_log_decay - cumulative, 0.0)))[:, None]
        state = tl.dot(tl.trans(b), decayed_updates.to(DTYPE), state * tl.exp(chunk_log_decay))
    tl.store(at, state, inside)


def selective_scan(
    xbc: Tensor,
    dt: Tensor,
    space: StateSpace,
    states: Tensor,
    spans: Tensor,
    has_prefill: bool,
    journal: DraftJournal | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """The chunked kernel rounds by where a chunk starts, so a `batch_invariant` prefill goes token by token."""
    _, heads, state_dim, head_dim = states.shape
    groups = (xbc.shape[1] - heads * head_dim) // (2 * state_dim)
    out = xbc.new_empty(len(xbc), heads * head_dim)
    grid = len(spans), heads, triton.cdiv(head_dim, _COLUMNS)
    args = xbc, dt, *space, states, spans, out
    constants = {"SHAPE": (groups, state_dim, heads, head_dim), "DT_STRIDE": dt.stride(0), "COLUMNS": _COLUMNS}
    journal_args = (journal.keys, journal.updates, journal.decays) if journal else (None, None, None)
    in_chunks = has_prefill and not batch_invariant
    launch(scan_step_kernel, grid, *args, *journal_args, 1 if in_chunks else ALL_TOKENS, **constants)
    if in_chunks:
        launch(scan_chunk_kernel, grid, *args, **constants, TOKENS=_CHUNK_TOKENS, num_stages=1)
    return out


@jit
def gated_group_norm_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GROUP: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
) -> None:
    """One token and one group."""
    token = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, triton.next_power_of_2(GROUP))
    live = places < GROUP
    columns = tl.program_id(1) * GROUP + places
    at = token * tl.num_programs(1) * GROUP + columns
    gate = tl.load(gates + token * GATE_STRIDE + columns, live, 0.0).to(tl.float32)
    gated = tl.load(x + at, live, 0.0).to(tl.float32) * gate * tl.sigmoid(gate)
    scale = tl.rsqrt(tl.sum(gated * gated) / GROUP + eps)
    tl.store(out + at, gated * scale * tl.load(weight + columns, live, 0.0), live)


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    tokens, width = x.shape
    group = width // groups
    out = x.new_empty(tokens, width)
    constants = {"GROUP": group, "GATE_STRIDE": gate.stride(0), "num_warps": 8 if group > 1024 else 4}
    launch(gated_group_norm_kernel, (tokens, groups), x, gate, weight, out, eps, **constants)
    return out
