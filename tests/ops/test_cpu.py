"""The C kernels against their twins, with each instruction set that this processor has, and what stands in for them."""

import dataclasses
import logging
import math
from functools import cache

import pytest
import torch

from batching.errors import ModelError
from batching.families.blocks import SILU, Activation
from batching.model.linear import Linear
from batching.ops.adapters import Choice, Factors
from batching.ops.batch import LayerCache
from batching.ops.cpu import layers, library
from batching.ops.cpu.calls import record
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.ggml import GRID_TYPES
from batching.ops.kernels import TWINS
from batching.ops.products import twin
from batching.ops.rope import HeadNorms, Projected
from batching.records import NO_WINDOW, SLOT_RANKS
from batching.runtime.backend import TorchBackend
from batching.runtime.check import check
from batching.runtime.device import Device
from tests.ops import matrices
from tests.ops.matrices import chooser, file_bits, matrix, of_type
from tests.ops.test_kernels import PADDING, mixed_step
from tests.support.direct import load, logits_at, relative_error
from tests.support.files import ANSWERS, COUNT, MODELS, TINY
from tests.support.server import serve

TYPES = [name for name in matrices.TYPES if name not in {*GRID_TYPES, "TQ1_0", "TQ2_0", "NVFP4"}]
GPTQ = MODELS / "tiny-gptq"
BEST = library.instruction_flags()


@pytest.fixture(params=dict.fromkeys([BEST, tuple(flag for flag in BEST if "vnni" not in flag), ()]), ids=" ".join)
def kernels(request, monkeypatch):
    monkeypatch.setattr(library, "instruction_flags", lambda: request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    return cpu_kernels()


def product_of(*parts, keep=None):
    return chooser(["cpu"], Device(), torch.float32, keep).build(parts)


def product_error(*parts):
    """Of the worst token: alone, in a small batch, and in one that takes two bands."""
    product, x = product_of(*parts), torch.randn(71, parts[0].inputs)
    found, expected = product(x), twin.multiply(x, parts)
    for count in (1, 5):
        torch.testing.assert_close(product(x[:count]), found[:count], rtol=1e-5, atol=1e-5 * float(found.std()))
    return max(map(relative_error, found, expected))


@pytest.mark.parametrize("name", TYPES)
def test_every_stored_type(name, kernels):
    rounded_codebook = name.startswith(("NF4", "FP8"))
    assert product_error(of_type(name, 40, 512)) < (5e-4 if rounded_codebook else 2e-4)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 64), (3, 16), (4, 128), (5, 48), (6, 96), (7, 256), (8, 16)])
def test_every_width_with_a_short_last_group(bits, group_size, has_zeros, kernels):
    assert product_error(matrix(64, (bits, group_size, 288, has_zeros))) < 1e-4


def test_matrices_side_by_side_whose_runs_and_scales_differ(kernels):
    first = matrix(161, (8, 32, 32, False), (5, 64, 160, False), (3, 128, 64, False))
    bf16 = [run.map(lambda each: each.bfloat16() if each.is_floating_point() else each) for run in first.runs]
    assert product_error(first, of_type("Q4_K", 24, 256), dataclasses.replace(first, stored=tuple(bf16))) < 1e-4


@pytest.mark.parametrize("name", ["Q8_0", "NF4", "FP8"])
def test_extreme_inputs_spoil_only_their_own_token(name, kernels):
    part, x = of_type(name, 32, 128), torch.randn(7, 128)
    x[0], x[1], x[2], x[3, 5], x[4], x[5, 9], x[6, 9] = 1, x[1] * 1e20, x[2] * 1e-20, 1e4, 0, math.nan, math.inf
    found, expected = product_of(part)(x), twin.multiply(x, [part])
    sizes = expected.abs().amax(1, keepdim=True)[:4]
    assert max(map(relative_error, found[:4] / sizes, expected[:4] / sizes)) < 1e-3
    assert not found[4].any() and not found[5:].isfinite().any()


def test_the_dense_matrix_can_be_had_back(kernels):
    part = of_type("Q4_K", 40, 256)
    assert relative_error(Linear(product_of(part), 256).dequantize(torch.float32, "cpu"), part.dequantize()) < 1e-6


@pytest.mark.parametrize("name", TYPES)
def test_weights_stay_near_the_size_of_their_file(name):
    kept = []
    product_of(of_type(name, 64, 1024), keep=lambda tensor: kept.append(tensor.contiguous().clone()) or kept[-1])
    assert 1 <= 8 * sum(tensor.nbytes for tensor in kept) / (64 * 1024) / file_bits(name) <= 1.2


def test_norms_and_gates(kernels):
    order, x, weight = torch.randperm(272, dtype=torch.int32), torch.randn(90, 272), torch.randn(272)
    ours, theirs = (torch.randn(90, 272) * 100).expand(2, -1, -1).clone()
    found, expected = kernels.add_norm(x, ours, weight, 1e-5, order), TWINS.add_norm(x, theirs, weight, 1e-5, order)
    assert relative_error(found, expected) < 1e-6 and ours.equal(theirs)
    assert relative_error(*(each.add_norm(x, None, weight, 0.5, None) for each in (kernels, TWINS))) < 1e-6
    gate, up = (torch.randn(90, 544) * torch.logspace(-2, 3, 90)[:, None]).chunk(2, dim=1)
    for arguments in [
        *((gate, up, kind, None) for kind in (SILU, Activation("gelu"), Activation("clamped", 1.702, 2.0))),
        (torch.randn(90, 4, 136)[:, :, 68:], up, Activation("sigmoid"), order),
    ]:
        assert max(map(relative_error, *(each.activate(*arguments) for each in (kernels, TWINS)))) < 2e-6


@pytest.mark.parametrize("widths", [(64,), (96, 5, 50)])
def test_adapters_change_only_their_own_tokens(widths, kernels):
    x, base = torch.randn(75, 96)[:, :48], torch.randn(75, sum(widths))
    factors = Factors(torch.randn(5, len(widths), SLOT_RANKS, 48), torch.randn(5, SLOT_RANKS, sum(widths)))
    owners = torch.cat([torch.full([21], 3), torch.randint(4, [54])]).int()
    choice = Choice(owners, *torch.tensor([[4, 0, 2, 3, 4], [1, 2, 3, 3, -1]], dtype=torch.int32))
    found, expected = base.clone(), base.clone()
    kernels.adapt(x, found, factors, choice, *widths)
    TWINS.adapt(x, expected, factors, choice, *widths)
    assert max(map(relative_error, found, expected)) < 1e-5
    assert (found == base).all(1).equal(owners == 0)


def step_in_float32(*arguments):
    cache, batch = mixed_step(*arguments)
    return LayerCache(cache.keys.float(), cache.values.float()), batch


@pytest.mark.parametrize(("pairs", "form"), [(24, "plain"), (24, "normed"), (6, "gated"), (16, "borrowing")])
def test_rope_with_the_cache_write(pairs, form, kernels):
    (cache, batch), norms = step_in_float32(2, 48), HeadNorms(*torch.randn(3, 48), 1e-6)
    own_cache, tokens = LayerCache(cache.keys.clone(), cache.values.clone()), len(batch.rows)
    qkv, rotation = torch.randn(tokens, 12, 48), torch.randn(tokens, 2, pairs)
    qkv[-PADDING:], rotation[-PADDING:] = qkv[0], rotation[0]  # padding all writes one slot
    asking, *stored = qkv.split([8, 2, 2], dim=1)
    heads = Projected(asking[:, ::2] if form == "gated" else asking[:, :4], *stored * (form != "borrowing"))
    given = heads, rotation, HeadNorms() if form == "plain" else norms
    assert relative_error(kernels.rope_store(*given, own_cache, batch), TWINS.rope_store(*given, cache, batch)) < 1e-6
    torch.testing.assert_close(own_cache[:2], cache[:2], equal_nan=True)


@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "has_sinks"),
    [(6, 2, 64, NO_WINDOW, False), (4, 2, 128, NO_WINDOW, True), (3, 1, 80, 50, False), (18, 1, 16, 1, True)],
)
def test_attention_in_a_mixed_step(heads, kv_heads, head_dim, window, has_sinks, two_way, kernels):
    cache, batch = step_in_float32(kv_heads, head_dim, window)
    if two_way:
        batch = dataclasses.replace(batch, horizons=batch.positions.clone())
        batch.horizons[8:69], batch.horizons[70:73] = int(batch.positions[68]), 2
    queries, sinks = torch.randn(len(batch.rows), heads, head_dim) * 4, torch.randn(heads) * 3 if has_sinks else None
    found, expected = (each.attend(queries, cache, batch, 0.11, sinks)[:-PADDING] for each in (kernels, TWINS))
    assert max(map(relative_error, found, expected)) < 2e-5


def test_an_8_bit_cache(kernels):
    full, batch = step_in_float32(2, 48, 50)
    batch = dataclasses.replace(batch, rows=batch.rows[:-PADDING], positions=batch.positions[:-PADDING])
    heads = Projected(*torch.randn(len(batch.rows), 8, 48).split([4, 2, 2], dim=1))
    rotation = torch.rand(len(batch.rows), 2, 24)
    parts = [(part * 30).char() for part in full[:2]] + [part[..., :1].abs() for part in full[:2]]
    caches = [LayerCache(*(part.clone() for part in parts)) for _ in range(2)]
    found, expected = (
        each.attend(each.rope_store(heads, rotation, HeadNorms(), cache, batch), cache, batch, 0.2, None)
        for each, cache in zip((kernels, TWINS), caches, strict=True)
    )
    assert max(map(relative_error, found, expected)) < 1e-3


def test_a_form_that_the_kernels_do_not_take_goes_to_the_twin_with_one_warning(caplog):
    kernels = cpu_kernels()
    for x in [torch.randn(2, 24), torch.randn(2, 32).bfloat16()] * 2:
        assert kernels.activate(x, x, SILU, None).equal(TWINS.activate(x, x, SILU, None))
    assert caplog.text.count("SLOW PATH") == 2 and "rows of 32 in torch.bfloat16" in caplog.text


@pytest.mark.parametrize(("model", "flags"), [(GPTQ, {}), (TINY, {"load_in_8bit": True, "cache_8bit": True})])
def test_a_server_runs_on_them(model, flags, caplog):
    with caplog.at_level(logging.INFO, "batching"), serve(model, speculation="off", **flags) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]
        assert server.resident.runner.kernels.attend is not TWINS.attend and server.resident.runner.graphs.replays
    assert "matrices run on cpu's kernels" in caplog.text and "SLOW PATH" not in caplog.text


def test_a_recording_repeats_kernels_and_torch_in_the_room_of_one_layer(kernels):
    product, weight, pool = product_of(of_type("Q8_0", 512, 256)), torch.rand(256), []
    given, out = torch.zeros(2, 9, 256)

    def body():
        x = given * 2
        for layer in range(40):
            x = kernels.activate(*product(kernels.add_norm(x, None, weight, 1e-5, None)).chunk(2, 1), SILU, None)
            x = x if layer % 10 else x.add_(given)
        out.copy_(x)

    replays = [record(body, pool) for _ in range(2)]
    assert not out.any() and len(pool) < 10
    for replay in replays * 2:
        given.normal_()
        replay()
        found = out.clone()
        body()
        assert found.any() and found.equal(out)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: x.repeat(1 << 20),
    ],
)
def test_what_a_replay_would_get_wrong_or_hold_too_much_of_is_not_recorded(body):
    x = torch.ones(2)
    assert record(lambda: body(x), []) is None


@pytest.mark.parametrize(
    ("name", "flag", "replays"),
    [
        ("tiny-exl2-low", None, 20),
        ("gguf/tiny-Q4_K_M.gguf", "cache_8bit", 20),
        ("gguf/gemma4.gguf", "load_in_8bit", 20),  # some of its matrices stay dense
        ("gguf/qwen3_5_moe.gguf", "load_in_8bit", 0),  # its twins read tensors on the host
    ],
)
def test_replayed_steps_give_the_very_logits_of_eager_ones(name, flag, replays):
    tokens, ends, flags = list(range(40)), [3, 6, 9, 12, 15, 18, *range(19, 41)], {flag: True} if flag else {}
    usual, eager = (load(MODELS / name, TorchBackend(Device(), eager=each), **flags) for each in (False, True))
    assert logits_at(usual, tokens, ends).equal(logits_at(eager, tokens, ends))
    assert (usual.graphs.replays, eager.graphs.replays) == (replays, 0)


def test_check_compares_the_kernels_with_their_twins(monkeypatch, capsys):
    assert check("cpu") and "the CPU's kernels: works" in capsys.readouterr().out
    monkeypatch.setitem(layers._ACTIVATIONS, "silu", 2)
    assert not check("cpu") and "activate: Disagreement" in capsys.readouterr().out


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_library", cache(library._library.__wrapped__))


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "'no-such-cc'"), ("cc -include gone.h", "gone.h")])
def test_without_a_working_compiler_torch_stands_in_and_says_why(compiler, cause, unbuilt, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    with serve(GPTQ) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]
    assert "SLOW PATH: plain torch does all the work" in caplog.text and cause in caplog.text
    with pytest.raises(ModelError, match="apt install gcc"):
        load(GPTQ, kernels="cpu")


def test_a_library_that_was_built_needs_no_compiler(monkeypatch):
    assert library.obstacle() is None
    monkeypatch.setattr(library, "_library", cache(library._library.__wrapped__))
    monkeypatch.setenv("PATH", "")
    assert library.obstacle() is None
