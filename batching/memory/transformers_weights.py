"""The estimate of the weights of a language model that transformers runs."""

import math
import re

from batching.checkpoint.quant.config import quantization_of, rounding_bits
from batching.checkpoint.safetensors.headers import TensorHeader, TensorHeaders
from batching.checkpoint.source import Source
from batching.settings import Loading

_GROUP_SIZE = 32
_GROUP_BYTES = {4: 19, 8: 34}  # by the width that --load-in-4bit or --load-in-8bit rounds to
_NEVER_ROUNDED = re.compile(r"emb|\bw[tp]e\b|\blm_head\b|\bgate\.|router")


def has_packed_weights(source: Source, settings: Loading) -> bool:
    return bool(quantization_of(source.config) or rounding_bits(settings, quantized=False))


def may_be_rounded(name: str, tensor: TensorHeader) -> bool:
    """Whether it is a matrix or a stack of them, other than the embeddings, the LM head and the routers."""
    is_matrix = len(tensor.shape) == 2 or (len(tensor.shape) == 3 and ".experts." in name)
    return is_matrix and name.endswith(".weight") and not _NEVER_ROUNDED.search(name)


def transformers_bytes(source: Source, settings: Loading, item_bytes: int) -> int:
    """Quantized matrices keep about their stored size. transformers converts all else to the activations' dtype."""
    if not has_packed_weights(source, settings):
        stored_dtype = str(source.config.get("dtype") or source.config.get("torch_dtype"))
        stored_item_bytes = 2 if stored_dtype.endswith("float16") else 4
        return source.weight_bytes * item_bytes // stored_item_bytes
    bits = rounding_bits(settings, quantized=False)
    total = 0
    for name, tensor in TensorHeaders(source.path, keeps_all=True).items():
        count = math.prod(tensor.shape)
        if bits and may_be_rounded(name, tensor) and tensor.shape[-1] % _GROUP_SIZE == 0:
            total += count // _GROUP_SIZE * _GROUP_BYTES[bits]
        elif name.endswith((".weight", ".bias")) and tensor.dtype in ("F16", "BF16", "F32"):
            total += count * item_bytes
        else:
            total += tensor.size_bytes
    return total
