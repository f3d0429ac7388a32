"""What kernels need to know of ggml's block types. The figures and tables come from the gguf package."""

from functools import cache

import gguf
import torch
from torch import Tensor

# A grid is ggml's word for a vector codebook: these types store one index into it for each 4 or 8 weights. A `Run`
# has a field for each weight, so it cannot hold them at their stored size.
GRID_TYPES = frozenset({"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"})
IQ4_VALUES = tuple(map(float, gguf.quants.IQ4_NL.kvalues))
# Our own type, for --load-in-4bit: Q4_0 with a zero point in one more byte, after the scale.
Q4_ZERO = "Q4_ZERO"


def block_size(type_name: str) -> tuple[int, int]:
    """The weights and the bytes in one block."""
    if type_name == Q4_ZERO:
        return 32, 19
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]


@cache
def grid_of(type_name: str) -> Tensor:
    """[entries, 4 or 8] int8, on the host. IQ1's entries are -1, 0 or 1, and the others' are magnitudes."""
    quant = getattr(gguf.quants, type_name)
    quant.init_grid()
    return torch.from_numpy(quant.grid[0, 0].astype("int8"))
