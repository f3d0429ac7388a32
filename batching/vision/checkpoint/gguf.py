"""The vision tower of a GGUF model: inside its file, as Ollama writes it, or in a projector (mmproj) beside it."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from difflib import SequenceMatcher

from batching.checkpoint.gguf.files import projectors_beside, without_tag
from batching.checkpoint.gguf.header import GgufTensor, Header, read_header
from batching.checkpoint.gguf.names import TensorNames
from batching.checkpoint.gguf.ollama import standardize
from batching.checkpoint.gguf.source import GgufSource
from batching.errors import ModelError
from batching.models import VISION_LANGUAGE_MODELS
from batching.registry.importers.ollama.manifests import projectors_in_store
from batching.vision.checkpoint.gguf_spec import GgufTower, TowerMetadata
from batching.vision.checkpoint.stored import Conversion, TowerFiles, TowerTensor
from batching.vision.spec import Json

_IN_LAYER = re.compile(r"v\.blk\.(\d+)\.(.*)")


def read_gguf_tower(source: GgufSource) -> TowerFiles | None:
    text_config = source.config
    towers = {model_type: model.gguf for model_type, model in VISION_LANGUAGE_MODELS.items() if model.gguf}
    usual = [model_type for model_type, tower in towers.items() if text_config["model_type"] in tower.text_model_types]
    if usual and _keys(source.header, "vision.").get("block_count"):
        return _read_tower(source.header, usual[0], towers[usual[0]], text_config, by_ollama=True)

    generic = [model_type for model_type, tower in towers.items() if tower.fits_any_decoder]
    by_projector_type = {towers[model_type].projector_type: model_type for model_type in [*generic, *usual]}
    header = _find_projector(source, by_projector_type)
    if header is None:
        return None
    model_type = by_projector_type[_projector_keys(header)["projector_type"]]
    return _read_tower(header, model_type, towers[model_type], text_config, by_ollama=False)


def _find_projector(source: GgufSource, projector_types: Container[str]) -> Header | None:
    """A folder may hold those of several models, so it has to fit. Of two that do, the more similar name wins."""
    paths = projectors_beside(source.path) or projectors_in_store(source.path)
    if not paths:
        return None
    fitting: dict[str, Header] = {}
    for path in paths:
        header = standardize(read_header([path]))
        keys = _projector_keys(header)
        if keys.get("projector_type") in projector_types and keys.get("projection_dim") == source.config["hidden_size"]:
            fitting.setdefault(without_tag(path.name), header)  # in 16 bits, if there is a choice
    if not fitting:
        raise ModelError(f"{paths[0].name} is for another model, or of a kind that is not supported")
    model_name = without_tag(source.path.name)
    most_similar = max(fitting, key=lambda name: SequenceMatcher(None, name, model_name).ratio())
    return fitting[most_similar]


def _read_tower(header: Header, model_type: str, tower: GgufTower, text_config: Json, by_ollama: bool) -> TowerFiles:
    keys = _keys(header, "vision.")
    vision_config = {
        "hidden_size": keys["embedding_length"],
        "num_attention_heads": keys["attention.head_count"],
        "patch_size": keys["patch_size"],
        "num_hidden_layers": keys["block_count"],
    }
    names = _tensor_names(tower, header, vision_config["hidden_size"])
    if tower.further_names:
        names = names.extended({}, tower.further_names(keys))
    conversions = tower.conversions if by_ollama else {**tower.conversions, **tower.llama_cpp_conversions}
    tensors = _tower_tensors(header, names, conversions)

    family_config = tower.config(TowerMetadata(_keys(header), keys, tensors, text_config))
    config = family_config | {
        "model_type": model_type,
        "text_config": text_config,
        "vision_config": vision_config | family_config["vision_config"],
    }
    processor_config: Json = {name: list(keys[name]) for name in ("image_mean", "image_std") if name in keys}
    if "preproc_image_size" in keys:
        processor_config["size"] = {"longest_edge": keys["preproc_image_size"]}
    return TowerFiles(config, processor_config, tensors, is_gguf=True)


def _tensor_names(tower: GgufTower, header: Header, hidden_size: int) -> TensorNames:
    """Older converters swapped the names of the MLP's two matrices."""
    names = tower.tensor_names
    up = header.tensors.get("v.blk.0.ffn_up.weight")
    if up is None or up.shape[1] == hidden_size:
        return names
    return replace(names, layer={**names.layer, "ffn_up": names.layer["ffn_down"], "ffn_down": names.layer["ffn_up"]})


def _tower_tensors(header: Header, names: TensorNames, conversions: Mapping[str, Conversion]) -> dict[str, TowerTensor]:
    """It leaves out what the tower has no place for, such as the decoder and an audio tower."""
    parts: defaultdict[str, list[GgufTensor]] = defaultdict(list)
    # The parts of one tensor go in the order of their names, except that q comes before k and v.
    for gguf_name in sorted(header.tensors, key=lambda name: (".attn_q." not in name, name)):
        if name := _translate(gguf_name, names):
            parts[name].append(header.tensors[gguf_name])
    tensors = {}
    for name, stored in parts.items():
        matching = (conversion for ending, conversion in conversions.items() if name.endswith(ending))
        tensors[name] = TowerTensor(tuple(stored), next(matching, Conversion()))
    return tensors


def _translate(gguf_name: str, names: TensorNames) -> str | None:
    prefix = ""
    table = names.model
    if in_layer := _IN_LAYER.fullmatch(gguf_name):
        prefix = f"{names.layers_module}.{in_layer[1]}."
        table = names.layer
        gguf_name = in_layer[2]
    if gguf_name in table:
        return prefix + table[gguf_name]
    stem, _, suffix = gguf_name.rpartition(".")
    return f"{prefix}{table[stem]}.{suffix}" if stem in table else None


def _keys(header: Header, section: str = "") -> Json:
    prefix = f"{header.metadata['general.architecture']}.{section}"
    return {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}


def _projector_keys(header: Header) -> Json:
    """A file that also has an audio tower states a type for each."""
    return _keys(header) | _keys(header, "vision.")
