"""The record with which a family in `batching.models` describes its GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from batching.checkpoint.gguf.layout import Restore, Split, as_stored
from batching.checkpoint.gguf.metadata import GgufMetadata, Json, mlp_config
from batching.checkpoint.gguf.names import STANDARD_NAMES, TensorNames


@dataclass(frozen=True, slots=True)
class GgufArchitecture:
    """A GgufArchitecture says how the files of one `general.architecture` differ from a safetensors checkpoint.

    The defaults suit a dense decoder with llama.cpp's standard keys and names, whose weights are stored unchanged.
    """

    name: str
    model_type: str  # `config` may name another, where several share the architecture
    config: Callable[[GgufMetadata], Json] = mlp_config  # its keys of config.json, on top of `base_config`
    tensor_names: TensorNames = STANDARD_NAMES
    splits: Mapping[str, Split] = field(default_factory=dict)  # by a fused name's parts, on top of the standard ones
    restore: Restore = as_stored
    is_encoder: bool = False

    ollama_name: str | None = None  # if Ollama's files have another
    ollama_pre_tokenizer: str = "default"  # its engine knows this by the architecture, so its files say `default`
    has_early_mxfp4: bool = False  # its files may use the type number that Ollama gave MXFP4 before ggml had one
    # Corrects in place what some converters leave out or get wrong. It sees the keys as the file spells them.
    fix_metadata: Callable[[Json], None] | None = None
