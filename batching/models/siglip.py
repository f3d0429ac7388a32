"""SigLIP in GGUF files. It is no family by itself, but the vision encoder of Gemma 3 and of Idefics 3."""

from batching.checkpoint.gguf.names import NameTable, TensorNames
from batching.models.base import Json
from batching.vision.checkpoint.gguf_spec import TowerMetadata


def gguf_vision_config(tower: TowerMetadata) -> Json:
    return {
        "intermediate_size": tower.shape("mlp.fc1.weight")[0],
        "image_size": tower.vision_keys["image_size"],
        "vision_use_head": False,
    }


def gguf_names(module: str, projector: NameTable) -> TensorNames:
    """Where a tensor has two names, the first is llama.cpp's and the second Ollama's."""
    return TensorNames(
        model={
            "v.patch_embd": f"{module}.embeddings.patch_embedding",
            "v.patch_embedding": f"{module}.embeddings.patch_embedding",
            "v.position_embd": f"{module}.embeddings.position_embedding",
            "v.position_embedding": f"{module}.embeddings.position_embedding",
            "v.post_ln": f"{module}.post_layernorm",
            "v.post_layernorm": f"{module}.post_layernorm",
            **projector,
        },
        layers_module=f"{module}.encoder.layers",
        layer={
            "ln1": "layer_norm1",
            "layer_norm1": "layer_norm1",
            "attn_q": "self_attn.q_proj",
            "attn_k": "self_attn.k_proj",
            "attn_v": "self_attn.v_proj",
            "attn_output": "self_attn.out_proj",
            "ln2": "layer_norm2",
            "layer_norm2": "layer_norm2",
            "ffn_up": "mlp.fc1",
            "mlp.fc1": "mlp.fc1",
            "ffn_down": "mlp.fc2",
            "mlp.fc2": "mlp.fc2",
        },
    )
