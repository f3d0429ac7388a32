"""The estimate against the bytes of the tensors that are alive after a load, and after a start."""

import ctypes
import dataclasses
import gc
import sys
from functools import cache, partial

import gguf
import pytest
import torch
from safetensors.torch import save_file

from batching.checkpoint.quant import ggml
from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.source import open_source
from batching.cli.fit import describe_fit
from batching.distributed.tensor.group import TensorParallelGroup
from batching.distributed.tensor.shard import Shard
from batching.distributed.tensor.weights import ShardLoader, shard_load_plan
from batching.memory.costs import row_workspace_bytes
from batching.memory.ledger import footprint
from batching.memory.weight_inventory import take_inventory
from batching.models import read_decoder_config
from batching.ops.kernels import REFERENCE_KERNELS
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.runtime.native_model import NativeModel
from batching.settings import Loading
from batching.types.memory import Capacity
from tests.memory.files import FORMATS, HIDDEN, TOKENS, WIDE, gguf_model, quantized
from tests.support.devices import SmallGPU
from tests.support.direct import InlineContext, describe
from tests.support.families import CASES, family_model
from tests.support.files import MODELS, QUANTIZED, edit_weights, variant
from tests.support.server import serve
from tests.support.swapping import status

ROOM_BYTES = 8 << 30
LARGER = {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDE,
    "vocab_size": TOKENS,
    "head_dim": 64,
    "vocab_size_per_layer_input": TOKENS,
    "hidden_size_per_layer_input": 128,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
HYBRID, SHARING = "qwen3_5_moe", "gemma4 with layer inputs and shared caches"
# Between them they have every kind of block, tied and untied.
BLOCKS = HYBRID, SHARING, "gemma4 with experts", "gpt_oss"


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    if request.param == "cpu":
        return Device()
    request.getfixturevalue("triton")
    # The weights get the GPU's layouts, and no kernel is tried.
    monkeypatch.setattr(NativeModel, "candidate_kernels", lambda self: REFERENCE_KERNELS)
    monkeypatch.setattr("batching.ops.matmul.choice.UNPROBED_BACKENDS", ("triton", "torch"))
    monkeypatch.setattr("batching.ops.matmul.dense.keeps_half_weights", lambda device, dtype: False)
    monkeypatch.setattr("batching.memory.load_choices.find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "batching.ops.matmul.humming", None)
    return SmallGPU(8192)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @cache
    def written(case, dtype=torch.bfloat16, wrapped=False, **changes):
        own = CASES[case][1]
        sizes = {name: size for name, size in LARGER.items() if own.get(name) or name in list(LARGER)[:4]}
        if case in ("gpt_oss", "mixtral"):
            sizes["intermediate_size"] = 256  # of each expert
            sizes["num_hidden_layers"] = 6  # later layers fill the slabs that the first one's experts begin
        folder = tmp_path_factory.mktemp("plain")
        family_model(folder, case, wrapped, dtype, **sizes | changes)
        return folder

    return written


def alive_bytes():
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values())


def opened(path, device, **settings):
    device.enter_thread()
    return TorchBackend(device, eager=True).open(describe(path, **settings), ROOM_BYTES)


def assert_weights_as_estimated(handle):
    estimate, before = handle.weight_bytes, alive_bytes()
    handle.load(InlineContext())
    held = alive_bytes() - before - getattr(handle.device, "pinned_bytes", 0)
    assert estimate == pytest.approx(held, rel=0.05)


@pytest.fixture(autouse=True)
def quick_walks(plain):
    """What was there before a test need not be walked through, or counted."""
    plain("mistral")
    gc.freeze()


@pytest.mark.parametrize(
    "type_name",
    ["F32", "F16", "BF16", *sorted(ggml.QUANTIZED_TYPES.intersection(gguf.GGMLQuantizationType.__members__))],
)
def test_every_ggml_type(type_name, device, tmp_path):
    # With so few bits, two layers would leave a twentieth of the slabs unfilled.
    sizes = {"layers": 8, "feed_forward": 1024} if type_name.startswith(("IQ1", "IQ2", "TQ")) else {}
    assert_weights_as_estimated(opened(gguf_model(tmp_path / "m.gguf", type_name, **sizes), device))


def test_a_gguf_hybrid_with_experts(device, tmp_path):
    sizes = {"layers": 4, "value_heads": 16, "experts": 8, "feed_forward": 256}
    assert_weights_as_estimated(opened(gguf_model(tmp_path / "m.gguf", "IQ4_XS", "35b-a3b", **sizes), device))


@pytest.mark.parametrize(
    ("case", "format"),
    [
        *(("mistral", format) for format in FORMATS),
        *(("mixtral", format) for format in ("GPTQ", "EXL2", "FP8", "NVFP4", "EXL3")),
        ("gpt_oss", "MXFP4"),
    ],
)
def test_every_format_of_a_folder(case, format, device, plain, tmp_path):
    assert_weights_as_estimated(opened(quantized(tmp_path / "m", plain(case), format), device, embeddings="host"))


@pytest.mark.parametrize("settings", [{}, {"load_in_4bit": True}], ids=str)
@pytest.mark.parametrize("case", BLOCKS)
def test_every_kind_of_block(case, settings, device, plain):
    assert_weights_as_estimated(opened(plain(case), device, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True, "embeddings": "device"},
        {"embeddings": "host"},
        {"dtype": "float16"},
        {"dtype": "float32"},
        {"load_in_4bit": True, "kernels": "torch"},
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [False, True])
def test_settings_that_change_the_size(tied, settings, device, plain):
    folder = plain("mistral", vocab_size=4 * TOKENS, tie_word_embeddings=tied)
    assert_weights_as_estimated(opened(folder, device, **settings))


def malloc_bytes():
    """fbgemm holds its weights in no tensor."""

    class Counts(ctypes.Structure):
        _fields_ = [("all", ctypes.c_size_t * 10)]

    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    counts = mallinfo2().all
    return counts[4] + counts[7]  # mapped by themselves, and in the heap


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it asks glibc")
@pytest.mark.parametrize("type_name", ["F32", "Q4_K"])
def test_a_cpu_without_its_kernels_dequantizes(type_name, tmp_path, monkeypatch):
    monkeypatch.setattr("batching.runtime.load_plan.unavailable_reason", lambda: "There is no compiler.")
    path = gguf_model(tmp_path / "m.gguf", type_name, hidden=2 * HIDDEN)
    opened(path, Device()).load(InlineContext())  # what a first load imports and caches does not count
    handle = opened(path, Device())
    before = malloc_bytes()
    handle.load(InlineContext())
    assert handle.weight_bytes == pytest.approx(malloc_bytes() - before, rel=0.05)


def test_each_part_of_a_split_and_a_ranks_shard(device, plain):
    load_plan = opened(plain(HYBRID), device, load_in_8bit=True).load_plan
    shard = shard_load_plan(load_plan, Shard(load_plan.config, 2))
    shard = dataclasses.replace(shard, loader=partial(ShardLoader, group=TensorParallelGroup(0, 2)))
    for part in load_plan.for_layers(range(1)), load_plan.for_layers(range(1, 3)), shard:
        device.pinned_bytes = 0
        assert_weights_as_estimated(NativeModel(part, device, eager=True))


@pytest.mark.parametrize("images", [0, 64])
def test_only_what_is_loaded_counts(images, device, plain, tmp_path):
    """Neither Mistral's second copy, nor layers that draft tokens, nor a tower that is turned off."""
    folder = variant(tmp_path / "m", plain("mistral", wrapped=True))
    spare = torch.zeros(8 << 20, dtype=torch.uint8).view(torch.bfloat16)
    unused = "mtp.layers.0.fc.weight", "model.language_model.layers.2.mlp.up_proj.weight", "model.audio_tower.x.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: spare.clone() for name in unused}))
    stored_bytes = open_source(folder).weight_bytes
    save_file({"layers.0.feed_forward.w1.weight": spare}, folder / "consolidated.safetensors")
    assert open_source(folder).weight_bytes == stored_bytes
    assert_weights_as_estimated(opened(folder, device, max_image_tokens=images))


@pytest.mark.parametrize(
    "name", [*QUANTIZED, *(f"formats/{path.parent.name}" for path in MODELS.glob("formats/*/config.json"))]
)
def test_the_formats_of_files_from_real_quantizers_are_those_that_are_decoded(name):
    source = open_source(MODELS / name)
    config, checkpoint = read_decoder_config(source.config), SafetensorsCheckpoint(source)
    inventory = take_inventory(source, config, Loading())
    assert inventory.is_quantized
    for matrix in (each for each in config.matrices if not each.is_small):
        if matrix.experts:
            decoded = checkpoint.experts(matrix.name, matrix.experts, matrix.inputs, matrix.outputs)("cpu")[0]
        else:
            decoded = checkpoint.matrix(matrix.name, matrix.inputs, matrix.outputs)("cpu")
        format = next(iter(inventory.formats[matrix.name]))
        if trellis := getattr(decoded, "trellis", None):
            assert format.trellis_bits == trellis.bits, matrix.name
            continue
        found = [
            (run.bits, run.rows, len(run.scales), run.scales.itemsize, run.zeros is not None, bool(run.codebook))
            for run in getattr(decoded, "runs", ())
        ]
        expected = []
        for run in format.runs:
            rows = round(run.share * matrix.inputs)
            expected.append(
                (run.bits, rows, -(-rows // (run.group_size or rows)), run.scale_bytes, run.zeros, run.codebook)
            )
        assert found == expected, matrix.name


@pytest.mark.parametrize(("case", "cache_bits"), [("mistral", None), ("mistral", 8), (HYBRID, None), (SHARING, None)])
def test_what_a_start_allocates(case, cache_bits, device, plain):
    """Each pool is grown by itself, so that a large one cannot hide the error of a small one."""
    handle = opened(plain(case), device, cache_8bit=cache_bits == 8)
    item_bytes, costs = handle.load_plan.dtype.itemsize, handle.costs
    handle.load(InlineContext())
    least = Capacity(320, 64, 4, 20, costs.window, 8 * bool(costs.window), 4 * bool(costs.state), cache_bits=cache_bits)

    def allocated(capacity):
        before, runner = alive_bytes(), handle.start(capacity)
        size = alive_bytes() - before
        runner.close()
        return size

    base = allocated(least)
    pools = {
        "cache": "pages",
        "windows": "window_pages",
        "states": "states",
        "batch": "rows",
        "adapters": "adapter_slots",
    }
    for purpose, field in pools.items():
        if purpose in footprint(least, costs) or purpose == "adapters":
            larger = dataclasses.replace(least, **{field: getattr(least, field) + 32})
            estimate = footprint(larger, costs)[purpose] - footprint(least, costs).get(purpose, 0)
            if purpose == "batch":
                estimate -= 32 * row_workspace_bytes(TOKENS, item_bytes)
            assert estimate == pytest.approx(allocated(larger) - base, rel=0.05), purpose


def test_create_model_the_loader_and_the_status_page_agree(tmp_path):
    path = gguf_model(tmp_path / "m.gguf", "IQ2_XXS", feed_forward=4 * WIDE)
    said = describe_fit(describe(path, max_seq_len=64), "cpu", None)
    with serve(path, max_seq_len=64) as server:
        [shown] = status(server).models
    assert f"weights      {shown.weight_bytes / 2**20:.1f} MiB" in said
    assert shown.weight_bytes == opened(path, Device()).weight_bytes
