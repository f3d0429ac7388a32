"""Each Triton kernel against its reference, and the reference of attention against a formula."""

import dataclasses
import math

import pytest
import torch

from batching.layers.specs import SILU, Activation
from batching.ops.attention_metadata import TILE_TOKENS, AttentionMetadata, LayerCache
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.reference.embedding import HostEmbeddingTable, pack_rows
from batching.ops.reference.gated_delta_net import Decay
from batching.ops.reference.lora import example_arguments
from batching.ops.reference.rope import QKV, HeadNorms
from batching.ops.triton.launch import intercept_launches
from batching.types.step import NO_WINDOW
from tests.support.attention import PADDING, mixed_step
from tests.support.direct import relative_error
from tests.support.dtypes import roundings
from tests.support.matrices import of_type


@pytest.fixture(autouse=True)
def on_device(tuned_device):
    torch.manual_seed(0)
    with tuned_device.torch:
        yield


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("width", [256, 1100])
def test_norm_and_activation(width, ordered, noise, dtype):
    kernels, order = triton_kernels(8), torch.randperm(width, dtype=torch.int32) if ordered else None
    x, weight, residual = noise(3, width), torch.randn(width), noise(3, width) * 100
    own_residual = residual.clone()
    found = kernels.add_norm(x, own_residual, weight, 1e-5, order)
    assert relative_error(found, REFERENCE_KERNELS.add_norm(x, residual, weight, 1e-5, order)) < roundings(1, dtype)
    assert torch.equal(own_residual, residual)
    assert relative_error(
        *(each.add_norm(x, None, weight, 1e-5, order) for each in (kernels, REFERENCE_KERNELS))
    ) < roundings(1, dtype)
    gate, up = (noise(3, 2 * width) * 3).chunk(2, dim=1)
    by_head = noise(3, 4, width // 2)[:, :, width // 4 :]
    for arguments in [
        *((gate, up, kind) for kind in (SILU, Activation("gelu"), Activation("clamped", 1.702, 2.0))),
        (by_head, up, Activation("sigmoid")),
    ]:
        assert relative_error(*(each.activate(*arguments, order) for each in (kernels, REFERENCE_KERNELS))) < roundings(
            1, dtype
        )


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(12, 128), (3, 40)])
def test_the_norm_of_each_head_with_its_gate(heads, head_dim, ordered, noise, dtype):
    width = heads * head_dim
    order = torch.randperm(width, dtype=torch.int32) if ordered else None
    arguments = noise(3, width), noise(3, 2 * width)[:, width:], torch.randn(head_dim), 1e-5, order
    assert relative_error(
        *(each.gated_norm(*arguments) for each in (triton_kernels(8), REFERENCE_KERNELS))
    ) < roundings(1, dtype)


@pytest.mark.parametrize("shape", [(5,), (5, 20)])
def test_the_table_of_rotations_is_exact_at_far_positions(shape):
    arguments = torch.randint(1 << 20, shape, dtype=torch.int32), 1e4 ** -torch.linspace(0, 1, 20), 1.2
    found, expected = (each.rope_table(*arguments) for each in (triton_kernels(8), REFERENCE_KERNELS))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_padding_gets_no_expert_and_its_slots_are_not_read(noise, dtype):
    logits, slots, shared = noise(4, 16), noise(8, 80), (noise(4, 80), noise(4, 1))
    slots[4:] = math.nan
    whole = REFERENCE_KERNELS.route(logits, 2, True, None)
    expected = REFERENCE_KERNELS.combine(slots, whole, *shared)[:2]
    for kernels in (REFERENCE_KERNELS, triton_kernels(8)):
        routes = kernels.route(logits, 2, True, None, real_tokens=torch.tensor([2], dtype=torch.int32))
        assert routes.experts.tolist() == [*whole.experts[:2].tolist(), [-1, -1], [-1, -1]]
        found = kernels.combine(slots, routes, *shared)
        assert relative_error(found[:2], expected) < roundings(1, dtype) and found.isfinite().all()


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4", "AWQ", "FP8"])
def test_embeddings_are_dequantized_in_one_launch(name, dtype):
    matrix = of_type(name, 3, 768)
    found = triton_kernels(8).dequantize_rows(*pack_rows(matrix.runs[0]), 2.0, dtype)
    assert relative_error(found, 2 * matrix.dequantize().T) < roundings(1, dtype)


def test_adapters_and_the_lookup(dtype, tuned_device):
    x, before, *rest = example_arguments(dtype, 512, 256, 64)
    found, expected = before.clone(), before.clone()
    triton_kernels(8).adapt(x, found, *rest, 256, 64)
    REFERENCE_KERNELS.adapt(x, expected, *rest, 256, 64)
    assert relative_error(found, expected) < roundings(2, dtype) < relative_error(before, expected)
    table, rows = (
        HostEmbeddingTable(tuned_device.pin(before.view(torch.int32).cpu())),
        torch.tensor([2, 0], dtype=torch.int32),
    )
    assert torch.equal(triton_kernels(8).look_up(table, rows).view(dtype), before[rows])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "variant"),
    [(4, 2, 64, 32, "plain"), (3, 1, 80, 40, "normed"), (2, 1, 48, 6, "gated"), (2, 1, 32, 16, "shared KV")],
)
def test_rope_with_the_cache_write(heads, kv_heads, head_dim, pairs, variant, noise, dtype):
    cache, batch = mixed_step(noise, kv_heads, head_dim)
    own_cache, tokens = LayerCache(*(part.clone() for part in cache[:2])), len(batch.rows)
    qkv, rotation = noise(tokens, 2 * heads + 2 * kv_heads, head_dim), torch.randn(tokens, 2, pairs)
    qkv[-PADDING:], rotation[-PADDING:] = qkv[0], rotation[0]  # padding all writes one slot
    queries, *stored = qkv.split([2 * heads, kv_heads, kv_heads], dim=1)
    projected = QKV(queries[:, ::2] if variant == "gated" else queries[:, :heads], *stored * (variant != "shared KV"))
    norms = HeadNorms() if variant == "plain" else HeadNorms(*torch.randn(3, head_dim), 1e-6)
    found = triton_kernels(8).rope_store(projected, rotation, norms, own_cache, batch)
    assert relative_error(found, REFERENCE_KERNELS.rope_store(projected, rotation, norms, cache, batch)) < roundings(
        1, dtype
    )
    torch.testing.assert_close(
        own_cache[:2], cache[:2], equal_nan=True, atol=roundings(10, dtype), rtol=roundings(10, dtype)
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "processors", "has_sinks"),
    [
        (4, 2, 64, NO_WINDOW, 1, False),
        (4, 2, 64, NO_WINDOW, 18, True),
        (3, 1, 80, 50, 24, False),
        (18, 1, 16, 1, 6, True),
        (1, 1, 512, 70, 6, False),
    ],
)
def test_attention_in_a_mixed_step(heads, kv_heads, head_dim, window, processors, has_sinks, noise, dtype):
    cache, batch = mixed_step(noise, kv_heads, head_dim, window)
    scale, sinks = 0.9 * head_dim**-0.5, torch.randn(heads) * 3 if has_sinks else None
    queries, expected = noise(len(batch.rows), heads, head_dim) * 2, []
    for token in range(len(queries) - PADDING):
        end = int(batch.positions[token]) + 1
        seen = torch.arange(max(0, end - window), end)
        pages = batch.page_table[batch.rows[token], seen // 16]
        keys, values = (part[pages, :, seen % 16].float().repeat_interleave(heads // kv_heads, 1) for part in cache[:2])
        scores = torch.einsum("hd,shd->hs", queries[token].float(), keys) * scale
        weights = torch.cat((scores, sinks[:, None]), 1).softmax(1)[:, :-1] if has_sinks else scores.softmax(1)
        expected.append(torch.einsum("hs,shd->hd", weights, values).flatten())
    for kernels in (REFERENCE_KERNELS, triton_kernels(processors)):
        found = kernels.attend(queries, cache, batch, scale, sinks)[:-PADDING]
        assert max(map(relative_error, found, expected)) < roundings(3, dtype)


@pytest.mark.parametrize(("head_dim", "window", "processors"), [(64, NO_WINDOW, 18), (80, 50, 1)])
def test_an_8_bit_cache_is_written_and_read_within_a_rounding_of_the_16_bit_one(
    head_dim, window, processors, noise, dtype
):
    full, batch = mixed_step(noise, 2, head_dim, window)
    qkv, rotation = noise(len(batch.rows), 8, head_dim), torch.rand(len(batch.rows), 2, head_dim // 2)
    qkv *= torch.rand(len(qkv), 8, 1) * 2
    qkv[1], qkv[-PADDING:], rotation[-PADDING:] = 0, qkv[0], rotation[0]
    heads, results = QKV(*qkv.split([4, 2, 2], dim=1)), []
    peaks = [part.abs().amax(3, keepdim=True).float() for part in full[:2]]
    codes = [(part / peak * 127).round().to(torch.int8) for part, peak in zip(full, peaks, strict=False)]
    small = [LayerCache(*(part.clone() for part in codes + peaks)) for _ in range(2)]
    for kernels, cache in zip(
        (REFERENCE_KERNELS, REFERENCE_KERNELS, triton_kernels(processors)), (full, *small), strict=True
    ):
        queries = kernels.rope_store(heads, rotation, HeadNorms(), cache, batch)
        results.append(kernels.attend(queries, cache, batch, head_dim**-0.5, None)[:-PADDING])
    assert max(map(relative_error, results[1], results[0])) < 0.03
    assert max(map(relative_error, results[2], results[1])) < roundings(5, dtype)
    assert relative_error(small[1].keys, small[0].keys) < roundings(1, dtype)


def decodes_of(noise, lengths, window=NO_WINDOW):
    """A length of 0 is padding. The sequences share pages, and each starts at another."""
    cache, pages = LayerCache(noise(32, 1, 16, 16), noise(32, 1, 16, 16)), -(-max(lengths) // 16)
    rows, lengths = torch.arange(len(lengths), dtype=torch.int32), torch.tensor(lengths, dtype=torch.int32)
    table = (rows[:, None] + torch.arange(pages, dtype=torch.int32) * 7) % 32
    batch = AttentionMetadata(
        rows, (lengths - 1).clamp(min=0), (lengths > 0).int(), rows.new_zeros(0, 2), table, 1, window
    )
    return noise(len(rows), 2, 16) * 2, cache, batch, 0.25, None


@pytest.mark.parametrize(
    ("lengths", "window"), [([40, 0, 700, 1, 300], NO_WINDOW), ([900, 5], 200), ([0] * 127 + [300, 300], NO_WINDOW)]
)
def test_decodes_are_split_and_merged_in_one_launch_again_and_again(lengths, window, noise, dtype):
    kernels, real = triton_kernels(3), [index for index, length in enumerate(lengths) if length]
    for _ in range(2):
        arguments = decodes_of(noise, lengths, window)
        found, expected = (each.attend(*arguments)[real] for each in (kernels, REFERENCE_KERNELS))
        assert max(map(relative_error, found, expected)) < roundings(3, dtype)


def test_one_long_context_among_short_ones_gets_its_share_of_the_programs(noise):
    """Each split leaves its weight, and with equal scores that is the log2 of its count of keys."""
    queries, *rest = decodes_of(noise, [100] * 7 + [2100] + [100] * 8)
    launches = []
    with intercept_launches(launches.append):
        triton_kernels(4).attend(queries.zero_(), *rest)
    [launch] = launches
    weights = launch.args[launch.kernel.arg_names.index("partial_weights")].fill_(math.nan)
    launch.run()
    keys = weights[~weights.isnan()][::2].exp2().round()
    assert keys.sum() == 2100 and keys.max() <= 256


def test_every_launch_shape_of_attention_takes_a_whole_tile(noise, dtype, monkeypatch):
    from batching.ops.triton import attention

    queries, cache, batch, *rest = decodes_of(noise, [200, 3 + TILE_TOKENS])
    rows, positions = torch.tensor([0] + [1] * TILE_TOKENS).int(), torch.tensor([199, *range(3, 3 + TILE_TOKENS)]).int()
    tiles = torch.tensor([[1, TILE_TOKENS]], dtype=torch.int32)
    batch = dataclasses.replace(
        batch, rows=rows, positions=positions, is_decode=batch.is_decode[:1], prefill_tiles=tiles
    )
    queries, offered = noise(len(rows), 2, 16), []
    expected = REFERENCE_KERNELS.attend(queries, cache, batch, *rest)

    def try_each(device, key, candidates, run):
        own = slice(0, 1) if key[0] == "decode" else slice(1, None)
        for candidate in candidates:
            out = run(candidate)
            assert relative_error(out[own].flatten(1), expected[own]) < roundings(3, dtype)
            out.fill_(math.nan)
            offered.append(candidate)

    monkeypatch.setattr(attention, "tuned", try_each)
    triton_kernels(2).attend(queries, cache, batch, *rest)
    assert len(offered) > 2


@pytest.mark.parametrize("window", [NO_WINDOW, 20])
def test_the_tokens_of_an_image_see_each_other_across_tiles(window, noise, dtype):
    cache, batch = mixed_step(noise, 2, 32, window)
    horizons = batch.positions.clone()
    horizons[8:69], horizons[70:73] = horizons[68].item(), 2
    queries, batch, expected = noise(len(horizons), 2, 32) * 2, dataclasses.replace(batch, horizons=horizons), []
    for token in range(len(queries) - PADDING):
        seen = torch.arange(max(0, int(batch.positions[token]) + 1 - window), int(horizons[token]) + 1)
        keys, values = (
            part[batch.page_table[batch.rows[token], seen // 16], :, seen % 16].float() for part in cache[:2]
        )
        weights = (torch.einsum("hd,shd->hs", queries[token].float(), keys) * 0.2).softmax(1)
        expected.append(torch.einsum("hs,shd->hd", weights, values).flatten())
    for kernels in (REFERENCE_KERNELS, triton_kernels(8)):
        assert max(
            map(relative_error, kernels.attend(queries, cache, batch, 0.2, None)[:-PADDING], expected)
        ) < roundings(3, dtype)


# First token, count, slot, position and draft tokens: a decode, a first token, two prefill chunks, and padding.
SPANS = [[0, 1, 3, 9, 0], [1, 1, 0, 0, 0], [2, 70, 4, 16, 0], [72, 2, 1, 0, 0], [0, 0, 2, 0, 0]]
# A decode and a replay, each with a draft, and a replay without one.
DRAFTS = [[0, 1, 3, 9, 2], [3, 3, 4, 16, 1], [7, 2, 1, 0, 0], [0, 0, 2, 0, 0]]


def stale(states):
    states[:2] = math.nan  # the slots of sequences at position 0
    return states


@pytest.mark.parametrize(("width", "spans"), [(2, SPANS), (4, SPANS), (4, DRAFTS)])
def test_the_convolution_goes_on_from_the_recent_inputs(width, spans, noise, dtype):
    x, weight, before = noise(74, 200)[:, :144], torch.randn(width, 144), stale(noise(5, width - 1, 144))
    for kernels in (REFERENCE_KERNELS, triton_kernels(8)):
        recent = before.clone()
        found = kernels.convolve(x, weight, recent, torch.tensor(spans, dtype=torch.int32))
        for first, count, slot, _, draft_count in spans[:-1]:
            inputs = torch.cat((before[slot].nan_to_num(), x[first : first + count + draft_count]))
            expected = torch.nn.functional.silu((inputs.unfold(0, width, 1) * weight.T).sum(2))
            assert relative_error(found[first : first + count + draft_count], expected) < roundings(2, dtype)
            assert torch.equal(recent[slot], inputs[count : count + width - 1])
        assert torch.equal(recent[2], before[2])


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "repeating", "spans"),
    [(24, 40, False, SPANS), (128, 16, True, SPANS), (24, 16, False, DRAFTS)],
)
def test_the_delta_rule_in_steps_and_in_chunks(key_dim, value_dim, repeating, spans, noise, dtype):
    """Against transformers' token-by-token version. A repeated key that hardly decays is the hard case for chunks."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    qkv, gates = noise(74, 4 * key_dim + 4 * value_dim), noise(74, 8)
    decay, before = Decay(-torch.rand(4) * 2, torch.randn(4)), stale(torch.randn(5, 4, key_dim, value_dim))
    if repeating:
        qkv[:, : 4 * key_dim], gates[:, :4], gates[:, 4:] = qkv[0, : 4 * key_dim].clone(), 6, -8
    q, k, v = qkv.float().split([2 * key_dim, 2 * key_dim, 4 * value_dim], dim=1)
    q, k = (part.view(74, 2, -1).repeat_interleave(2, dim=1) for part in (q, k))
    log_decay = decay.rates * torch.nn.functional.softplus(gates[:, 4:].float() + decay.biases)

    def expected(first, count, slot):
        own = (x[None, first : first + count] for x in (q, k, v.view(74, 4, -1), log_decay, gates[:, :4].sigmoid()))
        return torch_recurrent_gated_delta_rule(
            *own, initial_state=before[None, slot].nan_to_num(), output_final_state=True, use_qk_l2norm_in_kernel=True
        )

    for kernels in (REFERENCE_KERNELS, triton_kernels(8)):
        matrices, given = before.clone(), torch.tensor(spans, dtype=torch.int32)
        found = kernels.delta_rule(qkv, gates, decay, matrices, given, spans is SPANS)
        for first, count, slot, _, draft_count in spans[:-1]:
            out, state = expected(first, count + draft_count, slot)[0], expected(first, count, slot)[1]
            assert relative_error(found[first : first + count + draft_count], out[0].flatten(1)) < roundings(10, dtype)
            assert relative_error(matrices[slot], state[0]) < roundings(10, dtype)
        assert torch.equal(matrices[2], before[2])
