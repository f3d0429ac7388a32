"""The choices of a load that decide a model's size: its dtype, its kernels, and where its embeddings stay."""

from importlib.util import find_spec
from typing import NamedTuple

from batching.layers.specs import DecoderConfig
from batching.memory.inventory import Inventory
from batching.memory.layouts import Layout
from batching.memory.weights import weight_bytes
from batching.settings import Loading

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


class Hardware(NamedTuple):
    """This is what the choices depend on, of one device."""

    on_gpu: bool
    room_bytes: int
    has_bf16: bool = True
    has_c_kernels: bool = True  # of a CPU


class LoadChoices(NamedTuple):
    """These are made once for each device that holds some of a model."""

    dtype: str
    families: tuple[str, ...]  # of quantized matmuls, best first
    tables_on_host: bool  # the embeddings, unless the head multiplies by the same table


def choose(settings: Loading, config: DecoderConfig, inventory: Inventory, hardware: Hardware) -> LoadChoices:
    prefers_float16 = (inventory.is_quantized or config.stored_dtype == "float16") and not config.overflows_float16
    dtype = choose_dtype(settings, hardware.on_gpu, hardware.has_bf16, prefers_float16)

    def size_on(family: str) -> int:
        return weight_bytes(config, inventory, Layout(family, ITEM_BYTES[dtype], hardware.on_gpu), False)

    families: tuple[str, ...]
    if settings.kernels == "torch":
        families = ()
    elif hardware.on_gpu:
        families = _gpu_families(settings.kernels, inventory)
    elif hardware.has_c_kernels:
        families = "cpu", "dequantized"
    elif inventory.is_quantized and size_on("torch") < hardware.room_bytes < size_on("dequantized"):
        families = ()
    else:
        families = ("dequantized",)
    families = *families, "torch"

    tables_on_host = hardware.on_gpu and settings.embeddings == "host"
    if hardware.on_gpu and settings.embeddings == "auto":
        # A packed table cannot double as the head, so on a GPU it would be a second copy.
        is_copy = inventory.is_quantized and config.tied_head
        tables_on_host = is_copy or size_on(families[0]) > hardware.room_bytes // 3
    return LoadChoices(dtype, families, tables_on_host)


def choose_dtype(settings: Loading, on_gpu: bool, has_bf16: bool, prefers_float16: bool) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if not on_gpu:
        return "float32"
    return "bfloat16" if has_bf16 and not prefers_float16 else "float16"


def layout_for(families: tuple[str, ...], item_bytes: int, on_gpu: bool) -> Layout:
    family = "triton" if families[0] == "humming" and not find_spec("humming") else families[0]
    return Layout(family, item_bytes, on_gpu)


def _gpu_families(kernels: str, inventory: Inventory) -> tuple[str, ...]:
    if kernels != "auto":
        return tuple(dict.fromkeys([kernels, "triton"]))
    return ("humming", "triton") if inventory.prefers_humming else ("triton",)
