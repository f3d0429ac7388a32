"""GGUF files of random weights at Q4_K, in the shapes of LFM2 1.2B (short convolutions) and Granite 4 H 1B (Mamba2)."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf

from benchmarks.random_gguf import describe_vocabulary, write_tensors

MAMBA_HEADS, MAMBA_HEAD_DIM, STATE_DIM = 48, 64, 128
INNER = MAMBA_HEADS * MAMBA_HEAD_DIM
Tensors = dict[str, tuple[tuple[int, ...], str | float]]  # dimensions, and a type or a constant value


class Shape(NamedTuple):
    """A shape holds the sizes of a published model."""

    layers: int
    attention_layers: tuple[int, ...]
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {
    "lfm2": Shape(16, (2, 5, 8, 10, 12, 14), 2048, 8192, 32, 8, 65536),
    "granitehybrid": Shape(40, (5, 15, 25, 35), 1536, 4096, 12, 4, 100352),
}


def attention(shape: Shape, has_head_norms: bool) -> Tensors:
    dim = shape.hidden // shape.heads
    outputs = {"q": shape.hidden, "k": shape.kv_heads * dim, "v": shape.kv_heads * dim, "output": shape.hidden}
    norms = {f"attn_{part}_norm.weight": ((dim,), 1.0) for part in "qk" if has_head_norms}
    return norms | {f"attn_{part}.weight": ((count, shape.hidden), "Q4_K") for part, count in outputs.items()}


def short_conv(hidden: int) -> Tensors:
    return {
        "shortconv.in_proj.weight": ((3 * hidden, hidden), "Q4_K"),
        "shortconv.conv.weight": ((hidden, 3), 0.3),
        "shortconv.out_proj.weight": ((hidden, hidden), "Q4_K"),
    }


def mamba2(hidden: int) -> Tensors:
    channels = INNER + 2 * STATE_DIM
    return {
        "ssm_in.weight": ((INNER + channels + MAMBA_HEADS, hidden), "Q4_K"),
        "ssm_conv1d.weight": ((channels, 4), 0.3),
        "ssm_conv1d.bias": ((channels,), 0.1),
        "ssm_dt.bias": ((MAMBA_HEADS,), 0.0),
        "ssm_a": ((MAMBA_HEADS, 1), -0.1),
        "ssm_d": ((MAMBA_HEADS, 1), 1.0),
        "ssm_norm.weight": ((1, INNER), 1.0),
        "ssm_out.weight": ((hidden, INNER), "Q4_K"),
    }


def tensors(architecture: str) -> Iterator[tuple[str, tuple[int, ...], str | float]]:
    shape, is_lfm2 = SHAPES[architecture], architecture == "lfm2"
    hidden, wide = shape.hidden, shape.feed_forward
    yield "token_embd.weight", (shape.vocabulary, hidden), "Q6_K"
    yield "token_embd_norm.weight" if is_lfm2 else "output_norm.weight", (hidden,), 1.0
    for index in range(shape.layers):
        own: Tensors = {f"{part}_norm.weight": ((hidden,), 1.0) for part in ("attn", "ffn")}
        own |= {f"ffn_{part}.weight": ((wide, hidden), "Q4_K") for part in ("gate", "up")}
        own["ffn_down.weight"] = (hidden, wide), "Q4_K"
        if index in shape.attention_layers:
            own |= attention(shape, has_head_norms=is_lfm2)
        else:
            own |= short_conv(hidden) if is_lfm2 else mamba2(hidden)
        yield from ((f"blk.{index}.{name}", *details) for name, details in own.items())


def describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(128_000)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv([shape.kv_heads * (index in shape.attention_layers) for index in range(shape.layers)])
    writer.add_layer_norm_rms_eps(1e-5)
    if writer.arch == "lfm2":
        writer.add_shortconv_l_cache(3)
    else:
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(STATE_DIM)
        writer.add_ssm_group_count(1)
        writer.add_ssm_inner_size(INNER)
        writer.add_ssm_time_step_rank(MAMBA_HEADS)
        writer.add_rope_scaling_finetuned(False)
        writer.add_embedding_scale(12)
        writer.add_residual_scale(0.22)
        writer.add_logit_scale(6)
    describe_vocabulary(writer, shape.vocabulary)


def file_in(folder: Path, architecture: str) -> Path:
    """It is written on first use."""
    path = folder / f"random-{architecture}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        writer = gguf.GGUFWriter(partial, architecture)
        describe(writer, SHAPES[architecture])
        write_tensors(writer, partial, tensors(architecture))
        partial.rename(path)
    return path
