"""Write a GGUF of random weights: Llama 3 8B or Qwen3.5 27B (with its MTP head) at Q4_K_M, or 35B-A3B at IQ4_XS."""

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from tokenizers import pre_tokenizers

KEY_HEADS, STATE_DIM = 16, 128
# Random routers have no locality. With this skew, an LRU cache of a quarter of the experts hits as often as is reported
# for a trained model, 81%.
TRAINED_SKEW = 0.44
# Where a block has its 16-bit scales, and values for them that give weights of about 0.02.
SCALES = {"Q4_K": (0, [1e-4, 7.5e-4]), "Q5_K": (0, [5e-5, 7.7e-4]), "Q6_K": (208, [1.5e-5]), "IQ4_XS": (0, [1.5e-5])}
SCALES["Q8_0"] = 0, [2.7e-4]


@dataclass(frozen=True)
class Shape:
    """A shape holds the sizes of a published model."""

    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    value_heads: int  # of recurrent layers; a Llama has none
    experts: int
    usual_type: str
    vocabulary: int = 248320
    head_dim: int = 256
    mtp_layers: int = 0
    skew: float = 0  # of the routers: the row of the n-th favourite expert is scaled by n ** -skew


SHAPES = {
    "8b": Shape(32, 4096, 14336, 32, 8, 0, 0, "Q4_K", 128256, 128),
    "27b": Shape(64, 5120, 17408, 24, 4, 48, 0, "Q4_K", mtp_layers=1),
    "35b-a3b": Shape(40, 2048, 512, 16, 2, 32, 256, "IQ4_XS"),
}


def tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...], str | float]]:
    """Each one's name, dimensions, and type or constant value. The types are those that llama-quantize chooses."""
    hidden, wide, usual, values = shape.hidden, shape.feed_forward, shape.usual_type, shape.value_heads * STATE_DIM
    channels, edge = values + 2 * KEY_HEADS * STATE_DIM, shape.layers // 8
    yield "token_embd.weight", (shape.vocabulary, hidden), usual
    yield "output.weight", (shape.vocabulary, hidden), "Q6_K"
    yield "output_norm.weight", (hidden,), 1.0
    for index in range(shape.layers + shape.mtp_layers):
        favoured = not edge <= index < shape.layers - edge or (index - edge) % 3 == 2
        value_type = down_type = "Q6_K" if favoured else usual
        if usual == "IQ4_XS":
            value_type, down_type = "Q5_K", "Q5_K" if index < edge else usual
        own = {"attn_norm": ((hidden,), 1.0), "post_attention_norm" if values else "ffn_norm": ((hidden,), 1.0)}
        is_mtp = index == shape.layers
        if is_mtp:
            own |= {f"nextn.{norm}": ((hidden,), 1.0) for norm in ("enorm", "hnorm", "shared_head_norm")}
            own |= {"nextn.eh_proj": ((hidden, 2 * hidden), "Q8_0")}
        if index % 4 == 3 or is_mtp or not values:
            queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
            gated = 2 * queries if values else queries
            own |= {"attn_q": ((gated, hidden), usual), "attn_output": ((hidden, queries), usual)}
            own |= {"attn_k": ((keys, hidden), usual), "attn_v": ((keys, hidden), value_type)}
            own |= {f"attn_{part}_norm": ((shape.head_dim,), 1.0) for part in "qk" if values}
        else:
            own |= {"attn_qkv": ((channels, hidden), value_type), "attn_gate": ((values, hidden), usual)}
            own |= {f"ssm_{part}": ((shape.value_heads, hidden), usual) for part in ("alpha", "beta")}
            own |= {"ssm_conv1d": ((channels, 4), 0.3), "ssm_norm": ((STATE_DIM,), 1.0)}
            own |= {"ssm_out": ((hidden, values), usual)}
            yield f"blk.{index}.ssm_a", (shape.value_heads,), -0.1
            yield f"blk.{index}.ssm_dt.bias", (shape.value_heads,), 0.0
        for suffix, stack in ({"_exps": (shape.experts,), "_shexp": ()} if shape.experts else {"": ()}).items():
            own |= {f"ffn_{part}{suffix}": ((*stack, wide, hidden), usual) for part in ("gate", "up")}
            own |= {f"ffn_down{suffix}": ((*stack, hidden, wide), down_type)}
        if shape.experts:
            own |= {"ffn_gate_inp": ((shape.experts, hidden), "F32"), "ffn_gate_inp_shexp": ((hidden,), "F32")}
        yield from ((f"blk.{index}.{name}.weight", *details) for name, details in own.items())


def contents(dimensions: tuple[int, ...], kind: str | float, size_bytes: int, dice: np.random.Generator) -> np.ndarray:
    if isinstance(kind, float):
        return np.full(dimensions, kind, np.float32)
    if kind == "F32":
        return dice.standard_normal(dimensions, np.float32) * 0.02
    blocks = dice.bit_generator.random_raw(-(-size_bytes // 8)).view(np.uint8)[:size_bytes]
    (start, scales), block_bytes = SCALES[kind], gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks.reshape(-1, block_bytes)[:, start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return blocks


def skewed(router: np.ndarray, skew: float, dice: np.random.Generator) -> np.ndarray:
    gains = (1 + dice.permutation(len(router))) ** -float(skew)
    return router * (gains / gains.mean()).astype(np.float32)[:, None]


def describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    numbers = {
        "block_count": shape.layers + shape.mtp_layers,
        "context_length": 262144,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
    }
    of_hybrids = {
        "full_attention_interval": 4,
        "rope.dimension_count": shape.head_dim // 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": STATE_DIM,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * STATE_DIM,
    }
    if shape.value_heads:
        numbers |= of_hybrids
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    if shape.mtp_layers:
        numbers["nextn_predict_layers"] = shape.mtp_layers
    if shape.experts:
        numbers |= {"expert_count": shape.experts, "expert_used_count": 8}
        numbers |= {f"expert_{kind}feed_forward_length": shape.feed_forward for kind in ("", "shared_")}
    for key, number in numbers.items():
        writer.add_uint32(f"{writer.arch}.{key}", number)
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    describe_vocabulary(writer, shape.vocabulary)


def describe_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Every token past the bytes is a whole word, so each one reaches a stream at once."""
    pieces = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġw"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(pieces + [f"Ġw{number}" for number in range(size - len(pieces))])
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (size - 2))
    writer.add_token_merges(["Ġ w"])
    writer.add_eos_token_id(1)


def write(path: Path, shape: Shape, sparse: bool = False) -> None:
    """A sparse file has zeros for weights, which take no room on the disk."""
    architecture = "qwen35moe" if shape.experts else "qwen35" if shape.value_heads else "llama"
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer, shape)
    write_tensors(writer, path, tensors(shape), sparse, shape.skew)


def write_tensors(
    writer: gguf.GGUFWriter,
    path: Path,
    described: Iterator[tuple[str, tuple[int, ...], str | float]],
    sparse: bool = False,
    skew: float = 0,
) -> None:
    listed = []
    for name, dimensions, kind in described:
        stored = gguf.GGMLQuantizationType["F32" if isinstance(kind, float) else kind]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        listed.append((name, dimensions, kind, math.prod(dimensions) // block_weights * block_bytes))
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), listed[-1][3], stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    dice = np.random.default_rng(0)
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        for name, dimensions, kind, size_bytes in listed:
            file.seek(-file.tell() % writer.data_alignment + (size_bytes if sparse else 0), os.SEEK_CUR)
            if not sparse:
                tensor = contents(dimensions, kind, size_bytes, dice)
                is_router = name.endswith("ffn_gate_inp.weight")
                file.write((skewed(tensor, skew, dice) if is_router and skew else tensor).data)
        file.truncate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--skew", type=float, nargs="?", default=0, const=TRAINED_SKEW, help="of the routers")
    arguments = parser.parse_args()
    chosen = SHAPES[arguments.shape]
    write(arguments.file, replace(chosen, layers=arguments.layers or chosen.layers, skew=arguments.skew))
