"""transformers' names for a vision tower's tensors in GGUF, and what the converters did to them."""

from batching.checkpoint.gguf.header import GgufTensor
from batching.vision.checkpoint.stored import Change, Pieces

# Each table has transformers' name, and then llama.cpp's and Ollama's. `#` stands for a layer.
_PROJECTIONS = {f"{part}_proj": f"attn_{part}" for part in "qkv"}
_GATED = {f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


def _under(level: str, table: dict[str, str]) -> dict[str, str]:
    return {f"{level}.{name}": stored for name, stored in table.items()}


def _siglip(module: str) -> dict[str, str]:
    layer = _under("self_attn", _PROJECTIONS | {"out_proj": "attn_output"})
    layer |= {"layer_norm1": "ln1 layer_norm1", "layer_norm2": "ln2 layer_norm2"}
    layer |= {"mlp.fc1": "ffn_up mlp.fc1", "mlp.fc2": "ffn_down mlp.fc2"}
    embeddings = {"patch_embedding": "v.patch_embd v.patch_embedding"}
    embeddings |= {"position_embedding": "v.position_embd v.position_embedding"}
    rest = _under("embeddings", embeddings) | {"post_layernorm": "v.post_ln v.post_layernorm"}
    return _under(module, _under("encoder.layers.#", layer) | rest)


_GEMMA4_LAYER = _under("self_attn", _PROJECTIONS | {"o_proj": "attn_output"}) | _under("mlp", _GATED)
_GEMMA4_LAYER |= {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GEMMA4_LAYER |= {"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"}
_GEMMA4_LAYER |= {"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"}
_QWEN_LAYER = {"attn.qkv": "attn_qkv attn_q attn_k attn_v", "attn.proj": "attn_output"}
_QWEN_LAYER |= {"norm1": "ln1 norm1", "mlp.linear_fc1": "ffn_up mlp.linear_fc1"}
_QWEN_LAYER |= {"norm2": "ln2 norm2", "mlp.linear_fc2": "ffn_down mlp.linear_fc2"}
_PIXTRAL_LAYER = _under("attention", _PROJECTIONS | {"o_proj": "attn_output"}) | _under("feed_forward", _GATED)
_PIXTRAL_LAYER |= {"attention_norm": "ln1 attn_norm", "ffn_norm": "ln2 ffn_norm"}
_TABLES = {
    "idefics3": _siglip("vision_model") | {"connector.modality_projection.proj": "mm.model.fc"},
    "gemma3": {
        **_siglip("vision_tower"),
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight mm.mm_input_projection.weight",
        "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm mm.mm_soft_emb_norm",
    },
    "gemma4": {
        **_under("vision_tower.encoder.layers.#", _GEMMA4_LAYER),
        "vision_tower.patch_embedder.input_proj": "v.patch_embd",
        "vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
        "vision_tower.std_bias": "v.std_bias",
        "vision_tower.std_scale": "v.std_scale",
        "embed_vision.embedding_projection": "mm.input_projection",
    },
    "qwen3_5": {
        **_under("visual.blocks.#", _QWEN_LAYER),
        "visual.patch_embed.proj": "v.patch_embd v.patch_embed",
        "visual.patch_embed.proj.weight": "v.patch_embd.weight.1",
        "visual.pos_embed": "v.position_embd v.pos_embed",
        "visual.merger.norm": "v.post_ln v.merger.norm",
        "visual.merger.linear_fc1": "mm.0 v.merger.linear_fc1",
        "visual.merger.linear_fc2": "mm.2 v.merger.linear_fc2",
    },
    "mistral3": {
        **_under("vision_tower.transformer.layers.#", _PIXTRAL_LAYER),
        "vision_tower.patch_conv": "v.patch_embd v.patch_conv",
        "vision_tower.ln_pre": "v.pre_ln v.encoder_norm",
        "multi_modal_projector.norm": "mm.input_norm mm.norm",
        "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger mm.patch_merger.merging_layer",
        "multi_modal_projector.linear_1": "mm.1 mm.linear_1",
        "multi_modal_projector.linear_2": "mm.2 mm.linear_2",
    },
}
# By the end of transformers' name.
_CHANGES: dict[str, Change] = {"mm_soft_emb_norm.weight": "plus one", "input_proj.weight": "channels first"}
_LLAMA_CPPS: dict[str, Change] = {"patch_embed.proj.weight": "split by frame"}
_LLAMA_CPPS |= {f"attention.{part}_proj.weight": "pairs adjacent" for part in "qk"}


def translate(stored: dict[str, GgufTensor], wrapper: str, hidden: int, *, by_ollama: bool) -> dict[str, Pieces]:
    """It leaves out what the tower has no place for, such as the decoder and an audio tower."""
    table = _TABLES[wrapper.removesuffix("_moe")]
    names = {f"v.blk.#.{each}" if "#" in name else each: name for name, row in table.items() for each in row.split()}
    up, down = "v.blk.#.ffn_up", "v.blk.#.ffn_down"
    if (first := stored.get("v.blk.0.ffn_up.weight")) and first.shape[1] != hidden:  # older converters swapped them
        names[up], names[down] = names[down], names[up]
    found: dict[str, tuple[GgufTensor, ...]] = {}
    for key in sorted(stored, key=lambda key: (".attn_q." not in key, key)):  # q, k, v
        layer = key.split(".")[2] if key.startswith("v.blk.") else ""
        general = key.replace(f"v.blk.{layer}.", "v.blk.#.")
        stem, _, leaf = general.rpartition(".")
        if name := names.get(general) or (stem in names and f"{names[stem]}.{leaf}"):
            name = name.replace("#", layer)
            found[name] = (*found.get(name, ()), stored[key])
    changes = _CHANGES if by_ollama else _CHANGES | _LLAMA_CPPS
    return {
        name: Pieces(pieces, next((change for end, change in changes.items() if name.endswith(end)), "none"))
        for name, pieces in found.items()
    }
