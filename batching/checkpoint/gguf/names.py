"""Translates the names of a GGUF file's tensors to those of transformers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

# Vision and audio towers, their projectors, draft layers, and an assistant's clusters of tokens. The RoPE divisors go
# into the config.
_NOT_LANGUAGE_MODEL = re.compile(r"(v|a|mm|mtp|model\.vision_tower|rope_freqs|rope_factors_\w+)\.|masked_embd_")
INPUT_SCALE = ".input_scale"  # for quantizing a matrix's activations, which is not done
GLOBAL_SCALE = "global_scale"  # our suffix for a `.scale`, which multiplies its matrix
_SUFFIXES = {"weight": "weight", "bias": "bias", "scale": GLOBAL_SCALE}
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.*)")

NameTable = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class TensorNames:
    """A TensorNames maps the names in an architecture's GGUF files to those in transformers.

    A key without a suffix stands for a weight, its bias and its scale. A name that ends in parts joined by + is that of
    a fused tensor, which `layout.py` splits. Stored fingerprints hash these names, so an existing one must not change.
    """

    model: NameTable  # outside the layers
    layer: NameTable  # after `blk.N.`
    layers_module: str = "model.layers"
    by_layer_type: Mapping[str, NameTable] = field(default_factory=dict)  # on top of `layer`

    def extended(self, layer: NameTable, model: NameTable | None = None) -> "TensorNames":
        return replace(self, layer={**self.layer, **layer}, model={**self.model, **(model or {})})

    def translate(self, gguf_name: str, layer_types: Sequence[str]) -> str | None:
        """None for a tensor that has no place in the model."""
        in_layer = _IN_LAYER.fullmatch(gguf_name)
        if not in_layer:
            return _look_up(gguf_name, self.model)
        index = int(in_layer[1])
        table = self.layer
        if index < len(layer_types):
            table = {**table, **self.by_layer_type.get(layer_types[index], {})}
        name = _look_up(in_layer[2], table)
        return f"{self.layers_module}.{index}.{name}" if name else None


# llama.cpp's standard names, for a decoder whose modules are named as Llama's.
STANDARD_NAMES = TensorNames(
    model={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layer={
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.q+k+v",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.gate_proj",
        "ffn_up_exps": "mlp.experts.up_proj",
        "ffn_down_exps": "mlp.experts.down_proj",
        "ffn_gate_up_exps": "mlp.experts.gate+up",
    },
)


def _look_up(gguf_name: str, table: NameTable) -> str | None:
    if gguf_name in table:
        return table[gguf_name]
    stem, _, suffix = gguf_name.rpartition(".")
    if stem in table and suffix in _SUFFIXES:
        return f"{table[stem]}.{_SUFFIXES[suffix]}"
    return None


def is_language_model(gguf_name: str, num_layers: int) -> bool:
    if gguf_name.endswith(INPUT_SCALE):
        return False
    if in_layer := _IN_LAYER.fullmatch(gguf_name):
        return int(in_layer[1]) < num_layers  # draft layers may follow the model's own
    return not _NOT_LANGUAGE_MODEL.match(gguf_name)
