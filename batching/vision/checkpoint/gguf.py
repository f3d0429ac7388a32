"""The vision tower of a GGUF model: inside its file, as Ollama writes it, or in a projector (mmproj) beside it."""

from collections.abc import Container
from difflib import SequenceMatcher

from batching.checkpoint.gguf.files import projectors_beside, without_tag
from batching.checkpoint.gguf.header import Header, read_header
from batching.checkpoint.gguf.ollama import standardize
from batching.checkpoint.gguf.source import GgufSource
from batching.errors import ModelError
from batching.models.common import Json
from batching.registry.importers.ollama.manifests import projectors_in_store
from batching.vision.checkpoint.gguf_names import translate
from batching.vision.checkpoint.stored import Found

# The usual wrapper of each type of decoder, and llama.cpp's name for its projector.
_USUAL = {
    "llama": ("idefics3", "idefics3"),
    "gemma3_text": ("gemma3", "gemma3"),
    "gemma4_text": ("gemma4", "gemma4v"),
    "qwen3_5_text": ("qwen3_5", "qwen3vl_merger"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "qwen3vl_merger"),
    "mistral": ("mistral3", "pixtral"),
    "ministral3": ("mistral3", "pixtral"),
}
# These projectors need nothing of a decoder but its width. Mistral Small 3.1's file, for one, may say llama.
_FOR_ANY_DECODER = {"pixtral": "mistral3", "idefics3": "idefics3"}


def read_gguf_tower(source: GgufSource) -> Found | None:
    text = source.config
    wrapper, usual_projector = _USUAL.get(text["model_type"], ("", ""))
    is_inside = bool(wrapper and _keys(source.header).get("block_count"))
    wrappers = _FOR_ANY_DECODER | ({usual_projector: wrapper} if wrapper else {})  # by the projector's type
    header = source.header if is_inside else _projector(source, wrappers)
    if not header:
        return None
    if not is_inside:
        wrapper = wrappers[_projector_keys(header)["projector_type"]]
    keys, outer = _keys(header), _keys(header, "")
    hidden, heads, patch = keys["embedding_length"], keys["attention.head_count"], keys["patch_size"]
    tensors = translate(header.tensors, wrapper, hidden, by_ollama=is_inside)

    def shape(*endings: str) -> tuple[int, ...]:
        return next((each.stored[0].shape for name, each in tensors.items() if name.endswith(endings)), ())

    width = shape("up_proj.weight", "mlp.fc1.weight", "mlp.linear_fc1.weight")[0]  # not all files state it
    vision = {"hidden_size": hidden, "intermediate_size": width, "patch_size": patch}
    vision |= {"num_hidden_layers": keys["block_count"], "num_attention_heads": heads}
    own: Json = {"model_type": wrapper, "vision_config": vision, "text_config": text}
    merge, pooling = (keys | outer).get("spatial_merge_size") or 2, keys.get("projector.scale_factor")
    match wrapper:
        case "idefics3" | "gemma3":
            vision |= {"image_size": keys["image_size"], "vision_use_head": False}
            tokens = outer.get("mm.tokens_per_image") or (keys["image_size"] // patch // (pooling or 4)) ** 2
            own |= {"mm_tokens_per_image": tokens} if wrapper == "gemma3" else {"scale_factor": pooling}
        case "gemma4":
            vision |= {"num_key_value_heads": heads, "head_dim": hidden // heads, "pooling_kernel_size": pooling or 3}
            vision |= {"position_embedding_size": shape("position_embedding_table")[1]}
            vision |= {"use_clipped_linears": bool(shape("input_min")), "standardize": bool(shape("std_scale"))}
        case "mistral3":
            if not shape("merging_layer.weight"):
                raise ModelError("its projector merges no patches, as Pixtral 12B's, which is not supported")
            vision |= {"model_type": "pixtral", "image_size": keys["image_size"], "head_dim": hidden // heads}
            vision |= {"hidden_act": "gelu" if outer.get("use_gelu") else "silu"}
            own |= {"spatial_merge_size": merge, "multimodal_projector_bias": bool(shape("linear_1.bias"))}
        case _:
            vision |= {"spatial_merge_size": merge, "out_hidden_size": text["hidden_size"]}
            vision |= {"num_position_embeddings": shape("pos_embed.weight")[0]}
    stated: Json = {name: list(keys[name]) for name in ("image_mean", "image_std") if name in keys}
    stated |= {"size": {"longest_edge": keys["preproc_image_size"]}} if "preproc_image_size" in keys else {}
    return own, stated, tensors


def _keys(header: Header, level: str = "vision.") -> Json:
    prefix = f"{header.metadata['general.architecture']}.{level}"
    return {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}


def _projector_keys(header: Header) -> Json:
    """A file that also has an audio tower states a type for each."""
    return _keys(header, "") | _keys(header)


def _projector(source: GgufSource, types: Container[str]) -> Header | None:
    """A folder may hold those of several models, so it has to fit. Of two that do, the likelier name wins."""
    paths = projectors_beside(source.path) or projectors_in_store(source.path)
    fitting: dict[str, Header] = {}
    for path in paths:
        header = standardize(read_header([path]))
        keys = _projector_keys(header)
        if keys.get("projector_type") in types and keys.get("projection_dim") == source.config["hidden_size"]:
            fitting.setdefault(without_tag(path.name), header)  # in 16 bits, if there is a choice
    if paths and not fitting:
        raise ModelError(f"{paths[0].name} is for another model, or of a kind that is not supported")
    own = without_tag(source.path.name)
    return fitting[max(fitting, key=lambda name: SequenceMatcher(None, name, own).ratio())] if fitting else None
