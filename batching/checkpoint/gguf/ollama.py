"""Files in Ollama's store leave out or rename some of what llama.cpp's have. This gives them llama.cpp's header."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.header import EARLY_MXFP4, Header, unknown_type
from batching.checkpoint.gguf.metadata import Json
from batching.models import find_gguf_architecture

# Ollama's spelling and llama.cpp's, without the architecture in front.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def standardize(header: Header) -> Header:
    metadata = dict(header.metadata)
    architecture = find_gguf_architecture(metadata.get("general.architecture"))
    if architecture:
        metadata = _standard_metadata(metadata, architecture)
    if not (architecture and architecture.has_early_mxfp4):
        for name, stored in header.tensors.items():
            if stored.adjacent_nibbles:
                raise unknown_type(name, stored.path, EARLY_MXFP4)
    # Vision towers have this name too, in llama.cpp's projectors as well.
    tensors = {name.replace(".attn_out.", ".attn_output."): stored for name, stored in header.tensors.items()}
    return Header(metadata, tensors)


def _standard_metadata(metadata: Json, architecture: GgufArchitecture) -> Json:
    if architecture.fix_metadata:
        architecture.fix_metadata(metadata)

    stated_prefix = f"{metadata['general.architecture']}."
    prefix = f"{architecture.name}."
    metadata = {_with_prefix(key, stated_prefix, prefix): value for key, value in metadata.items()}
    metadata["general.architecture"] = architecture.name
    for ollama_key, standard_key in _KEYS.items():
        if prefix + ollama_key in metadata:
            metadata.setdefault(prefix + standard_key, metadata[prefix + ollama_key])

    if metadata.get("tokenizer.ggml.pre", "default") == "default":
        # Llama 3's tokenizer is used under several architectures, and shares `llama` with others.
        has_llama3_tokens = "<|start_header_id|>" in metadata.get("tokenizer.ggml.tokens", ())
        metadata["tokenizer.ggml.pre"] = "llama-bpe" if has_llama3_tokens else architecture.ollama_pre_tokenizer
    return metadata


def _with_prefix(key: str, old: str, new: str) -> str:
    return new + key.removeprefix(old) if key.startswith(old) else key
