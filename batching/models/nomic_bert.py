"""Nomic's BERT in GGUF files: an encoder with RoPE and a gated MLP, which transformers runs."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.names import TensorNames
from batching.models import bert

_GGUF_NAMES = TensorNames(
    model={
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "emb_ln",
    },
    layers_module="encoder.layers",
    layer={
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_up": "mlp.fc11",
        "ffn_gate": "mlp.fc12",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    },
)

FAMILY = [
    GgufArchitecture(
        "nomic-bert", model_type="nomic_bert", config=bert.gguf_config, tensor_names=_GGUF_NAMES, is_encoder=True
    )
]
