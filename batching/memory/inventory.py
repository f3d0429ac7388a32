"""The matrices that the decoder will load, each with its form. What else the files hold does not count."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.quant.config import quantization_of, rounding_bits
from batching.checkpoint.safetensors.headers import TensorHeaders
from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.layers.projections import projections
from batching.layers.specs import DecoderConfig, MoESpec, ParallelMoESpec
from batching.memory.forms import ROUNDED, Form, floats, ggml_form
from batching.memory.safetensors_forms import folder_form
from batching.settings import Loading

EMBEDDINGS, LAYER_EMBEDDINGS, HEAD = "model.embed_tokens", "model.embed_tokens_per_layer", "lm_head"
# Besides routers, the loader reads these into float32, however they are stored.
_SMALL = ".in_proj_a", ".in_proj_b", ".shared_expert_gate", ".router.proj"

# From a matrix's name and its count of inputs. None if the files lack it.
Finder = Callable[[str, int], Form | None]


class Matrix(NamedTuple):
    """This is one of the decoder's matrices, or one projection of all of a block's experts."""

    name: str
    inputs: int
    outputs: int
    experts: int = 0
    is_small: bool = False


@dataclass(frozen=True, slots=True)
class Inventory:
    """It holds the forms of a whole model, and so serves every part of a split one."""

    forms: dict[str, Counter[Form]]  # by name; experts may differ in theirs
    has_own_head: bool  # a tied model's files may hold a head all the same

    @property
    def is_quantized(self) -> bool:
        return any(form.is_quantized for forms in self.forms.values() for form in forms)

    @property
    def prefers_humming(self) -> bool:
        quantized = [form for forms in self.forms.values() for form in forms if form.is_quantized]
        return bool(quantized) and all(form.prefers_humming for form in quantized)


def matrices(config: DecoderConfig) -> Iterator[Matrix]:
    """Of the layers that `config` holds, and so without the embeddings and the head."""
    for inputs, outputs in projections(config):
        for name, count in outputs.items():
            yield Matrix(name, inputs, count, is_small=name.endswith(_SMALL))
    for spec in config.blocks:
        if isinstance(spec, MoESpec):
            yield Matrix(f"{spec.name}.experts.gate_proj", config.hidden, spec.width, spec.count)
            yield Matrix(f"{spec.name}.experts.up_proj", config.hidden, spec.width, spec.count)
            yield Matrix(f"{spec.name}.experts.down_proj", spec.width, config.hidden, spec.count)
            if not isinstance(spec, ParallelMoESpec):  # whose router is among the projections
                yield Matrix(spec.router, config.hidden, spec.count, is_small=True)


def tables(config: DecoderConfig) -> Iterator[Matrix]:
    yield Matrix(EMBEDDINGS, config.hidden, config.vocabulary)
    if config.layer_input_width:
        yield Matrix(LAYER_EMBEDDINGS, config.layer_input_width * len(config.layers), config.vocabulary)


def head(config: DecoderConfig) -> Matrix:
    return Matrix(HEAD, config.hidden, config.vocabulary)


def take_inventory(
    source: Source, config: DecoderConfig, settings: Loading, headers: TensorHeaders | None = None
) -> Inventory:
    """A caller that has listed a folder's tensors passes them on, since a model may have 100,000."""
    find = _gguf_finder(source) if isinstance(source, GgufSource) else _folder_finder(source, headers)
    has_own_head = not config.tied_head or find(HEAD, config.hidden) is not None
    ends = [*tables(config), *[head(config)] * has_own_head]
    listed = [*ends, *matrices(config)]
    stored = Inventory({matrix.name: _forms(matrix, find) for matrix in listed}, has_own_head)
    bits = rounding_bits(settings, stored.is_quantized)
    if bits is None:
        return stored
    rounded = {
        matrix.name: Counter({ROUNDED[8 if matrix in ends else bits]: matrix.experts or 1})
        for matrix in listed
        if not matrix.is_small and matrix.inputs % 32 == 0
    }
    return Inventory(stored.forms | rounded, has_own_head)


def _forms(matrix: Matrix, find: Finder) -> Counter[Form]:
    """What is missing or damaged counts as 16 bits. The load then says what is wrong with it."""
    if matrix.is_small:
        return Counter([floats(4)])
    block, _, projection = matrix.name.rpartition(".")
    whole = find(matrix.name, matrix.inputs)
    if not matrix.experts:
        return Counter([whole or floats(2)])
    stack = whole or find(f"{block}.gate_up_proj", matrix.inputs)
    if stack:
        return Counter({stack: matrix.experts})
    return Counter(find(f"{block}.{n}.{projection}", matrix.inputs) or floats(2) for n in range(matrix.experts))


def _gguf_finder(source: GgufSource) -> Finder:
    forms = {}
    for name, stored in source.tensors.items():
        form = ggml_form(stored.type_name, stored.size_bytes / math.prod(stored.shape))
        fused = re.fullmatch(r"(.*\.)([a-z]+(?:\+[a-z]+)+)\.weight", name)
        if not fused:
            forms[name] = form
            continue
        for part in fused[2].split("+"):
            projection = f"in_proj_{part}" if "linear_attn" in name else f"{part}_proj"
            forms[f"{fused[1]}{projection}.weight"] = form
    return lambda name, inputs: forms.get(f"{name}.weight")


def _folder_finder(source: Source, headers: TensorHeaders | None) -> Finder:
    tensors = TensorHeaders(source.path) if headers is None else headers
    quantization = quantization_of(source.config)

    def find(name: str, inputs: int) -> Form | None:
        if not any(f"{name}.{part}" in tensors for part in ("weight", "qweight", "weight_packed", "q_weight")):
            return None
        try:
            return folder_form(tensors, name, inputs, quantization)
        except (ModelError, ArithmeticError, LookupError, TypeError, ValueError):
            return floats(2)

    return find
