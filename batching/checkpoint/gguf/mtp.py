"""The MTP head of a GGUF model: the layer after its last, in its own file or in one beside it."""

from collections.abc import Iterator
from dataclasses import replace

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.header import GgufTensor, Header
from batching.checkpoint.gguf.layout import TensorView
from batching.checkpoint.gguf.metadata import Json
from batching.checkpoint.gguf.source import GgufSource
from batching.errors import ModelError

_NAMES = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
    # Copies of the model's own, which are never read.
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_head": "shared_head.head",
}
_OLLAMA_PREFIXES = {
    "mtp.fc.": "nextn.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "nextn.enorm.",
    "mtp.pre_fc_norm_hidden.": "nextn.hnorm.",
    "mtp.norm.": "nextn.shared_head_norm.",
    "mtp.layers.0.": "",
}
# llama.cpp adds one to all of Qwen's norms, and Ollama only to those inside the layer.
_UNCHANGED_BY_OLLAMA = ".enorm.weight", ".hnorm.weight", ".shared_head.norm.weight"


def holds_mtp_head(header: Header) -> bool:
    return "mtp.fc.weight" in header.tensors or any(name.endswith(".nextn.eh_proj.weight") for name in header.tensors)


class GgufMTPSource(GgufSource):
    """A GgufMTPSource has a model's config and tokenizer, but only the tensors of an MTP head."""

    def __init__(self, model: GgufSource, header: Header, layer_name: str) -> None:
        """`header` is that of the head's file. `layer_name` is the family's name for the head's layer."""
        super().__init__(model.path)
        self._cached = model._contents
        self._layer_name = layer_name
        self._index: int = model.config["num_hidden_layers"]
        self._by_ollama = "mtp.fc.weight" in header.tensors
        self._tensors = self._translate(header)

    @property
    def architecture(self) -> GgufArchitecture:
        usual = super().architecture

        def restore(name: str, view: TensorView, config: Json) -> TensorView:
            return view if name.endswith(_UNCHANGED_BY_OLLAMA) else usual.restore(name, view, config)

        return replace(usual, restore=restore) if self._by_ollama else usual

    @property
    def tensors(self) -> dict[str, GgufTensor]:
        return self._tensors

    def split_tensors(self) -> Iterator[tuple[str, TensorView]]:
        for name, view in super().split_tensors():
            yield self._layer_name + name.removeprefix(f"model.layers.{self._index}"), view

    def _translate(self, header: Header) -> dict[str, GgufTensor]:
        architecture = self.architecture
        layer = f"blk.{self._index}."
        stored_tensors = {_as_llama_cpp_names(name, layer): stored for name, stored in header.tensors.items()}
        projection = stored_tensors.get(f"{layer}nextn.eh_proj.weight")
        hidden = self.config["hidden_size"]
        is_same_family = header.metadata.get("general.architecture") == architecture.name
        if not (is_same_family and projection and projection.shape == (hidden, 2 * hidden)):
            raise ModelError("It was made for a model of another architecture or size.")

        names = architecture.tensor_names.extended(_NAMES)
        tensors = {}
        for name, stored in stored_tensors.items():
            if not name.startswith(layer):
                continue
            translated = names.translate(name, layer_types=())
            if translated is None:
                raise ModelError(f"Its tensor {name} is not supported.")
            tensors[translated] = stored
        return tensors


def _as_llama_cpp_names(name: str, layer: str) -> str:
    for prefix, standard in _OLLAMA_PREFIXES.items():
        if name.startswith(prefix):
            return layer + standard + name.removeprefix(prefix)
    return name
