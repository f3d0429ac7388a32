"""The choices of a load that decide a model's size: its dtype, its kernels, and where its embeddings stay."""

from importlib.util import find_spec
from typing import NamedTuple

from batching.layers.specs import DecoderConfig
from batching.memory.kernel_layouts import KernelLayout
from batching.memory.weight_inventory import WeightInventory
from batching.memory.weights import weight_bytes
from batching.settings import Loading

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


class Hardware(NamedTuple):
    """Hardware holds what the choices depend on, of one device."""

    on_gpu: bool
    room_bytes: int  # that are free for the model
    has_bf16: bool = True
    has_c_kernels: bool = True  # of a CPU


class LoadChoices(NamedTuple):
    """LoadChoices are made once for each device that holds some of a model."""

    dtype: str
    matmul_backends: tuple[str, ...]  # the matmul backends, best first
    embeddings_on_host: bool  # the embeddings, unless the LM head multiplies by the same table


def make_load_choices(
    settings: Loading, config: DecoderConfig, inventory: WeightInventory, hardware: Hardware
) -> LoadChoices:
    suits_float16 = inventory.is_quantized or config.stored_dtype == "float16"
    prefers_float16 = suits_float16 and not config.overflows_float16
    dtype = choose_dtype(settings, hardware.on_gpu, hardware.has_bf16, prefers_float16)

    def size_with(backend: str) -> int:
        layout = KernelLayout(backend, ITEM_BYTES[dtype], hardware.on_gpu)
        return weight_bytes(config, inventory, layout, embeddings_on_host=False)

    families: tuple[str, ...]
    if settings.kernels == "torch":
        families = ("torch",)
    elif hardware.on_gpu:
        families = *_gpu_backends(settings, inventory), "torch"
    elif hardware.has_c_kernels:
        families = "cpu", "dequantized", "torch"
    elif inventory.is_quantized and size_with("torch") < hardware.room_bytes < size_with("dequantized"):
        families = ("torch",)  # the weights fit only while they stay packed
    else:
        families = "dequantized", "torch"

    embeddings_on_host = hardware.on_gpu and settings.embeddings == "host"
    if hardware.on_gpu and settings.embeddings == "auto":
        # A packed table cannot double as the LM head, so on a GPU it would be a second copy.
        is_copy = inventory.is_quantized and config.tied_head
        embeddings_on_host = is_copy or size_with(families[0]) > hardware.room_bytes // 3
    return LoadChoices(dtype, families, embeddings_on_host)


def choose_dtype(settings: Loading, on_gpu: bool, has_bf16: bool, prefers_float16: bool) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if not on_gpu:
        return "float32"
    return "bfloat16" if has_bf16 and not prefers_float16 else "float16"


def layout_for(families: tuple[str, ...], item_bytes: int, on_gpu: bool) -> KernelLayout:
    """That of the first backend which is installed."""
    backend = families[0]
    if backend == "humming" and not find_spec("humming"):
        backend = "triton"
    return KernelLayout(backend, item_bytes, on_gpu)


def _gpu_backends(settings: Loading, inventory: WeightInventory) -> tuple[str, ...]:
    kernels = settings.kernels
    if kernels == "auto":
        kernels = "humming" if inventory.prefers_humming and not settings.deterministic else "triton"
    return ("triton",) if kernels == "triton" else (kernels, "triton")
