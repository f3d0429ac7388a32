"""The C kernels against their references, with each instruction set of this processor, and the fallback to torch."""

import dataclasses
import inspect
import logging
import math
from functools import cache

import pytest
import torch

from batching.errors import ModelError
from batching.layers.specs import SILU, Activation
from batching.ops.attention_metadata import LayerCache
from batching.ops.cpu import layers, library
from batching.ops.cpu.calls import record
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.kernels import REFERENCE_KERNELS
from batching.ops.reference.gated_delta_net import Decay
from batching.ops.reference.lora import LoRAMapping, LoRAWeights
from batching.ops.reference.moe import Routes
from batching.ops.reference.rope import QKV, HeadNorms
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.runtime.install_check import check
from batching.types.model import SLOT_RANKS
from batching.types.step import NO_WINDOW
from tests.support.attention import PADDING, mixed_step
from tests.support.direct import describe, load, logits_at, relative_error
from tests.support.files import ANSWERS, COUNT, MODELS, TINY
from tests.support.matrices import chooser, of_type
from tests.support.server import serve

GPTQ = MODELS / "tiny-gptq"


def test_norms_and_gates(c_kernels):
    order, x, weight = torch.randperm(272, dtype=torch.int32), torch.randn(90, 272), torch.randn(272)
    ours, theirs = (torch.randn(90, 272) * 100).expand(2, -1, -1).clone()
    found, expected = (
        c_kernels.add_norm(x, ours, weight, 1e-5, order),
        REFERENCE_KERNELS.add_norm(x, theirs, weight, 1e-5, order),
    )
    assert relative_error(found, expected) < 1e-6 and ours.equal(theirs)
    assert (
        relative_error(*(each.add_norm(x, None, weight, 0.5, None) for each in (c_kernels, REFERENCE_KERNELS))) < 1e-6
    )
    gate, up = (torch.randn(90, 544) * torch.logspace(-2, 3, 90)[:, None]).chunk(2, dim=1)
    for arguments in [
        *((gate, up, kind, None) for kind in (SILU, Activation("gelu"), Activation("clamped", 1.702, 2.0))),
        (torch.randn(90, 4, 136)[:, :, 68:], up, Activation("sigmoid"), order),
        (torch.randn(90, 17, 32)[:, :, 16:], up, Activation("sigmoid"), None),
    ]:
        assert max(map(relative_error, *(each.activate(*arguments) for each in (c_kernels, REFERENCE_KERNELS)))) < 2e-6


@pytest.mark.parametrize("widths", [(64,), (96, 5, 50)])
def test_adapters_change_only_their_own_tokens(widths, c_kernels):
    x, base = torch.randn(75, 96)[:, :48], torch.randn(75, sum(widths))
    factors = LoRAWeights(torch.randn(5, len(widths), SLOT_RANKS, 48), torch.randn(5, SLOT_RANKS, sum(widths)))
    owners = torch.cat([torch.full([21], 3), torch.randint(4, [54])]).int()
    choice = LoRAMapping(owners, *torch.tensor([[4, 0, 2, 3, 4], [1, 2, 3, 3, -1]], dtype=torch.int32))
    found, expected = base.clone(), base.clone()
    c_kernels.adapt(x, found, factors, choice, *widths)
    REFERENCE_KERNELS.adapt(x, expected, factors, choice, *widths)
    assert max(map(relative_error, found, expected)) < 1e-5
    assert (found == base).all(1).equal(owners == 0)


@pytest.mark.parametrize(("count", "top_k", "renormalize"), [(256, 8, True), (6, 2, False), (4, 4, True)])
def test_routing_and_combining(count, top_k, renormalize, c_kernels):
    logits, gains = torch.randn(50, count + 3).mul(4).round()[:, :count], None if renormalize else torch.rand(count)
    logits[7, 1] = math.nan
    found, expected = (each.route(logits, top_k, renormalize, gains) for each in (c_kernels, REFERENCE_KERNELS))
    assert found.experts.equal(expected.experts)  # ties too
    torch.testing.assert_close(found.weights[8:], expected.weights[8:])
    routes, slots = Routes(found.experts, torch.rand(50, top_k)), torch.randn(50 * top_k, 48)
    for shared in ((None, None), (torch.randn(50, 48), torch.randn(50, 2)[:, :1])):
        assert relative_error(*(each.combine(slots, routes, *shared) for each in (c_kernels, REFERENCE_KERNELS))) < 1e-6


@pytest.mark.parametrize(("key_heads", "key_dim", "heads", "value_dim"), [(2, 128, 4, 128), (2, 24, 6, 48)])
def test_recurrences_over_decodes_drafts_and_prefills(key_heads, key_dim, heads, value_dim, c_kernels):
    # First token, count, slot, position, draft tokens. Slot 3 belongs to nobody, and slot 1 was somebody else's.
    spans = torch.tensor([[0, 1, 4, 9, 0], [1, 1, 0, 70, 3], [5, 2, 1, 0, 0], [7, 130, 2, 5, 0], [0, 0, 3, 0, 0]]).int()
    channels = 2 * key_heads * key_dim + heads * value_dim
    x, taps, controls = torch.randn(137, channels + 16)[:, 16:], torch.randn(4, channels), torch.randn(137, 2 * heads)
    before = torch.randn(5, 3, channels), torch.randn(5, heads, key_dim, value_dim)
    before[0][1], before[1][1] = math.nan, math.nan
    decay, results = Decay(-torch.rand(heads) * 3, torch.randn(heads)), []
    for each in (c_kernels, REFERENCE_KERNELS):
        recent, states = (tensor.clone() for tensor in before)
        qkv = each.convolve(x, taps, recent, spans)
        results.append((qkv, each.delta_rule(qkv, controls, decay, states, spans, True), recent, states))
    for found, expected in zip(*results, strict=True):
        assert max(map(relative_error, found, expected)) < 2e-5


def step_in_float32(*arguments):
    return mixed_step(torch.randn, *arguments)


@pytest.mark.parametrize(("pairs", "variant"), [(24, "plain"), (24, "normed"), (6, "gated"), (16, "shared KV")])
def test_rope_with_the_cache_write(pairs, variant, c_kernels):
    (cache, batch), norms = step_in_float32(2, 48), HeadNorms(*torch.randn(3, 48), 1e-6)
    own_cache, tokens = LayerCache(cache.keys.clone(), cache.values.clone()), len(batch.rows)
    qkv, rotation = torch.randn(tokens, 12, 48), torch.randn(tokens, 2, pairs)
    qkv[-PADDING:], rotation[-PADDING:] = qkv[0], rotation[0]  # padding all writes one slot
    queries, *stored = qkv.split([8, 2, 2], dim=1)
    heads = QKV(queries[:, ::2] if variant == "gated" else queries[:, :4], *stored * (variant != "shared KV"))
    given = heads, rotation, HeadNorms() if variant == "plain" else norms
    assert (
        relative_error(
            c_kernels.rope_store(*given, own_cache, batch), REFERENCE_KERNELS.rope_store(*given, cache, batch)
        )
        < 1e-6
    )
    torch.testing.assert_close(own_cache[:2], cache[:2], equal_nan=True)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "has_sinks"),
    [(6, 2, 64, NO_WINDOW, False), (4, 2, 128, NO_WINDOW, True), (3, 1, 80, 50, False), (18, 1, 16, 1, True)],
)
def test_attention_in_a_mixed_step(heads, kv_heads, head_dim, window, has_sinks, bidirectional, c_kernels):
    cache, batch = step_in_float32(kv_heads, head_dim, window)
    if bidirectional:
        batch = dataclasses.replace(batch, horizons=batch.positions.clone())
        batch.horizons[8:69], batch.horizons[70:73] = int(batch.positions[68]), 2
    queries, sinks = torch.randn(len(batch.rows), heads, head_dim) * 4, torch.randn(heads) * 3 if has_sinks else None
    found, expected = (
        each.attend(queries, cache, batch, 0.11, sinks)[:-PADDING] for each in (c_kernels, REFERENCE_KERNELS)
    )
    assert max(map(relative_error, found, expected)) < 2e-5


def test_an_8_bit_cache(c_kernels):
    full, batch = step_in_float32(2, 48, 50)
    batch = dataclasses.replace(batch, rows=batch.rows[:-PADDING], positions=batch.positions[:-PADDING])
    heads = QKV(*torch.randn(len(batch.rows), 8, 48).split([4, 2, 2], dim=1))
    rotation = torch.rand(len(batch.rows), 2, 24)
    parts = [(part * 30).char() for part in full[:2]] + [part[..., :1].abs() for part in full[:2]]
    caches = [LayerCache(*(part.clone() for part in parts)) for _ in range(2)]
    found, expected = (
        each.attend(each.rope_store(heads, rotation, HeadNorms(), cache, batch), cache, batch, 0.2, None)
        for each, cache in zip((c_kernels, REFERENCE_KERNELS), caches, strict=True)
    )
    assert max(map(relative_error, found, expected)) < 1e-3


def test_an_input_that_the_kernels_do_not_take_goes_to_the_reference_with_one_warning(caplog):
    kernels = cpu_kernels()
    for x in [torch.randn(2, 24), torch.randn(2, 32).bfloat16()] * 2:
        assert kernels.activate(x, x, SILU, None).equal(REFERENCE_KERNELS.activate(x, x, SILU, None))
    assert caplog.text.count("SLOW PATH") == 2 and "rows of 32 in torch.bfloat16" in caplog.text


@pytest.mark.parametrize(("model", "flags"), [(GPTQ, {}), (TINY, {"load_in_8bit": True, "cache_8bit": True})])
def test_a_server_runs_on_them(model, flags, caplog):
    with caplog.at_level(logging.INFO, "batching"), serve(model, speculation="off", **flags) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]
        assert server.core.runner.kernels.attend is not REFERENCE_KERNELS.attend and server.core.runner.graphs.replays
    assert "matrices run on cpu's kernels" in caplog.text and "SLOW PATH" not in caplog.text


def test_a_recording_repeats_kernels_and_torch_in_the_memory_of_one_layer(c_kernels):
    matmul, weight, pool = (
        chooser(["cpu"], Device(), torch.float32).build([of_type("Q8_0", 512, 256)]),
        torch.rand(256),
        [],
    )
    given, out = torch.zeros(2, 9, 256)

    def body():
        x = given * 2
        for layer in range(40):
            x = c_kernels.activate(*matmul(c_kernels.add_norm(x, None, weight, 1e-5, None)).chunk(2, 1), SILU, None)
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
        ("gguf/qwen3_5_moe.gguf", None, 20),
        ("gguf/qwen3_5_moe_wide.gguf", None, 20),
        ("gguf/gemma4_moe.gguf", "load_in_8bit", 20),
        ("gguf/gpt_oss.gguf", None, 20),
    ],
)
def test_replayed_steps_give_the_very_logits_of_eager_ones(name, flag, replays, caplog):
    tokens, ends, flags = list(range(40)), [3, 6, 9, 12, 15, 18, *range(19, 41)], {flag: True} if flag else {}
    usual, eager = (load(MODELS / name, TorchBackend(Device(), eager=each), **flags) for each in (False, True))
    assert logits_at(usual, tokens, ends).equal(logits_at(eager, tokens, ends))
    assert (usual.graphs.replays, eager.graphs.replays) == (replays, 0) and "could not be captured" not in caplog.text


def test_pages_from_8_bit_activations_are_not_taken_for_those_of_float32():
    backend = TorchBackend(Device())
    models = (describe(MODELS / "gguf" / "tiny-Q4_K_M.gguf", dtype=dtype) for dtype in ("auto", "float32"))
    assert len({backend.open(model, 1 << 30).cache_root for model in models}) == 2


def test_check_compares_the_kernels_with_their_references(monkeypatch, capsys):
    assert check("cpu") and "the CPU's kernels: works" in capsys.readouterr().out
    monkeypatch.setitem(layers.ACTIVATION_CODES, "silu", 2)
    assert not check("cpu") and "activate: Disagreement" in capsys.readouterr().out


def forget_loaded_library(monkeypatch):
    monkeypatch.setattr(library, "load_library", cache(inspect.unwrap(library.load_library)))


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget_loaded_library(monkeypatch)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "'no-such-cc'"), ("cc -include gone.h", "gone.h")])
def test_without_a_working_compiler_torch_stands_in_and_says_why(compiler, cause, unbuilt, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    with serve(GPTQ) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]
    assert "SLOW PATH: plain torch does all the work" in caplog.text and cause in caplog.text
    with pytest.raises(ModelError, match="apt install gcc"):
        load(GPTQ, kernels="cpu")


def test_a_library_that_was_built_needs_no_compiler(monkeypatch):
    assert library.unavailable_reason() is None
    forget_loaded_library(monkeypatch)
    monkeypatch.setenv("PATH", "")
    assert library.unavailable_reason() is None
