"""Write a 4-bit model with random weights and the shape of Llama 3 8B."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

GROUP = 128
HEAD_DIM = 128
SHARD_BYTES = 1 << 30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # for its faster random numbers


@dataclass(frozen=True)
class Shape:
    """A shape holds the sizes of a Llama; the defaults are the 8B's."""

    layers: int = 32
    hidden: int = 4096
    feed_forward: int = 14336
    kv_heads: int = 8
    vocabulary: int = 128256


def random_words(rows: int, columns: int) -> Tensor:
    return torch.randint(-(1 << 31), (1 << 31) - 1, (rows, columns), dtype=torch.int32, device=DEVICE).cpu()


def dense(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, device=DEVICE).mul_(0.02).half().cpu()


def gptq(inputs: int, outputs: int) -> dict[str, Tensor]:
    """Symmetric, without act-order."""
    return {
        "qweight": random_words(inputs // 8, outputs),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.empty(inputs // GROUP, outputs).uniform_(0.001, 0.002).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def exl2(permutation: Tensor, outputs: int, bits: int) -> dict[str, Tensor]:
    """As the quantizer does, the first tenth of the rows gets the next wider type."""
    groups = len(permutation) // GROUP
    widths = torch.full((groups,), bits)
    widths[: -(-groups // 10)] = {4: 5, 6: 8}[bits]
    rows = widths * GROUP // 32
    return {
        "q_weight": random_words(int(rows.sum()), outputs),
        "q_invperm": permutation.int(),
        "q_scale": random_words(groups, outputs // 8),
        "q_scale_max": (0.06 / 2**widths).half(),
        "q_groups": torch.stack((widths, rows.cumsum(0) - rows), dim=1).flatten().short(),
    }


def weights(shape: Shape, format: str) -> Iterator[tuple[str, Tensor]]:
    hidden, wide, kv = shape.hidden, shape.feed_forward, shape.kv_heads * HEAD_DIM
    yield "model.embed_tokens.weight", dense(shape.vocabulary, hidden)
    yield "model.norm.weight", torch.ones(hidden).half()

    def named(name: str, parts: dict[str, Tensor]) -> list[tuple[str, Tensor]]:
        return [(f"{name}.{part}", tensor) for part, tensor in parts.items()]

    for index in range(shape.layers):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"{layer}.{norm}.weight", torch.ones(hidden).half()
        for inputs, projections in (
            (hidden, {"self_attn.q_proj": hidden, "self_attn.k_proj": kv, "self_attn.v_proj": kv}),
            (hidden, {"self_attn.o_proj": hidden}),
            (hidden, {"mlp.gate_proj": wide, "mlp.up_proj": wide}),
            (wide, {"mlp.down_proj": hidden}),
        ):
            shared = torch.randperm(inputs)
            for name, outputs in projections.items():
                parts = gptq(inputs, outputs) if format == "gptq" else exl2(shared, outputs, 4)
                yield from named(f"{layer}.{name}", parts)
    if format == "gptq":
        yield "lm_head.weight", dense(shape.vocabulary, hidden)
    else:
        yield from named("lm_head", exl2(torch.randperm(hidden), shape.vocabulary, 6))


def save_in_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    """Only one shard is in memory at a time, so that the GPU report's other parts have room beside this."""
    names: list[list[str]] = []
    shard: dict[str, Tensor] = {}

    def save() -> None:
        save_file(shard, folder / f"{len(names)}.partial", metadata={"format": "pt"})
        names.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(each.nbytes for each in shard.values()) > SHARD_BYTES:
            save()
        shard[name] = tensor
    save()

    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    files = [f"model-{number:05}-of-{len(names):05}.safetensors" for number in range(1, len(names) + 1)]
    if len(names) == 1:
        files = ["model.safetensors"]
    else:
        index = {name: file for file, listed in zip(files, names, strict=True) for name in listed}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    for number, file in enumerate(files):
        (folder / f"{number}.partial").rename(folder / file)


def tokenizer(vocabulary: int) -> Tokenizer:
    """Every token past the bytes is a whole word, so each one reaches a stream at once."""
    special = ["<s>", "</s>"]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{number}" for number in range(vocabulary - len(pieces))]
    made = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges=[]))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(special)
    return made


def write(folder: Path, shape: Shape, format: str) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    save_in_shards(weights(shape, format), folder)
    tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))
    details = {"group_size": GROUP, "desc_act": False, "sym": True} if format == "gptq" else {"head_bits": 6}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.feed_forward,
        "num_attention_heads": shape.hidden // HEAD_DIM,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 32768,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "torch_dtype": "float16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "quantization_config": {"quant_method": format, "bits": 4, **details},
    }
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(names, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", choices=["gptq", "exl2"], default="gptq")
    parser.add_argument("--layers", type=int, default=Shape.layers)
    arguments = parser.parse_args()
    write(arguments.folder, Shape(layers=arguments.layers), arguments.format)
