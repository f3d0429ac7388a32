"""A LoRA adapter as PEFT saves it, checked against its base without reading a weight."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, deserialize, safe_open

from batching.checkpoint.safetensors.source import files_stamp, read_json, read_text
from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest, ModelError
from batching.layers.projections import projections
from batching.layers.specs import DecoderConfig
from batching.models import read_config
from batching.registry import hub
from batching.registry.encoder import is_encoder
from batching.registry.fingerprint import fingerprint
from batching.registry.json_file import write_whole
from batching.registry.ownership import job_folder
from batching.registry.paths import expand
from batching.registry.support import parallel_obstacle
from batching.settings import Record, explain_all
from batching.types.model import Adapter, AdapterPart, ModelKey

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
BASE_RECORD = "base.fingerprint"
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "arrow_config", "kasa_config", "monteclora_config"),
)
_REWRITES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga|astra", re.IGNORECASE)
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_[AB]\.weight")
_WRAPPERS = re.compile(r"^(model\.|language_model\.|text_model\.)*")


class WrongBase(InvalidRequest, ModelError):
    """An adapter was trained on other weights. Its requests get a 400, as sending them again would not help."""


class _Config(Record):
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] = {}
    use_rslora: bool = False
    base_model_name_or_path: str = ""

    def scale(self, module: str, rank: int) -> float:
        own = (alpha for key, alpha in self.alpha_pattern.items() if re.match(rf"(.*\.)?({key.pattern})$", module))
        return next(own, self.lora_alpha) / float(rank**0.5 if self.use_rslora else rank)


def locate_adapter(given: str) -> str:
    """Its folder, after a download if it is named by a Hugging Face id."""
    path = hub.download(given) if hub.is_hub_id(given) and not expand(given).exists() else expand(given)
    return str((path.parent if path.name in (CONFIG, TENSORS) else path).resolve())


def adapter_stamp(folder: Path) -> int:
    return files_stamp([folder / CONFIG, folder / TENSORS, folder / BASE_RECORD])


def record_base(adapter_folder: Path, base_fingerprint: str) -> None:
    """From now on the adapter runs only on weights with this fingerprint."""
    write_whole(adapter_folder / BASE_RECORD, base_fingerprint)


def check_base(name: str, adapter_folder: Path, base: Path, accepted: str | None) -> None:
    """An adapter without a record runs on any weights. `accepted` is the fingerprint of one more base to allow."""
    record = adapter_folder / BASE_RECORD
    if record.exists() and fingerprint(base) not in (read_text(record).strip(), accepted):
        job = job_folder(adapter_folder)
        raise WrongBase(
            f"The adapter of {name} was trained on other weights than its base has now, and would garble its replies. "
            "Put the old weights back, or move it to the new ones: its owner with "
            f"POST /v1/fine_tuning/jobs/{job.name if job else 'ID'}/rebase, or an admin by registering or updating "
            "it with create_model.py --rebase.",
            "model",
        )


def describe_adapter(folder: Path, base: ModelKey) -> Adapter:
    if obstacle := parallel_obstacle(base.settings, "adapters"):
        raise ModelError(f"The adapter in {folder} cannot be served: {obstacle}. Merge it into its base with PEFT.")
    try:
        return _describe(folder, adapter_stamp(folder), base)
    except ValidationError as error:
        raise ModelError(f"{folder / CONFIG}: {explain_all(error)}") from None
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{folder / TENSORS} is damaged or incomplete: {error}") from None


@lru_cache(maxsize=256)
def _describe(folder: Path, stamp: int, base: ModelKey) -> Adapter:
    for name in (CONFIG, TENSORS):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} is not a PEFT adapter's folder: it has no {name}.")
    stated, of_base = read_json(folder / CONFIG), open_source(base.path).config
    _check_features(folder, stated)
    if is_encoder(of_base) or not (decoder := read_config(of_base)):
        raise ModelError(f"Adapters need a native family, and {base.path} runs through transformers.")
    config, file = _Config.model_validate(stated), safe_open(folder / TENSORS, "numpy")
    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in sorted(file.keys())}
    made_for = f", as it was made for {config.base_model_name_or_path}" if config.base_model_name_or_path else ""
    misfit = f"The adapter in {folder} does not fit {base.path}{made_for}:"
    sizes = {name: (each.inputs, count) for each in projections(decoder) for name, count in each.outputs.items()}
    parts, strangers = {}, []
    for key in shapes:
        stem = key.rpartition(".lora_")[0]
        down, up = f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
        if not (found := _FACTOR.fullmatch(key)):
            raise ModelError(f"The adapter in {folder} holds {key}. Only LoRA's A and B matrices are supported.")
        if down not in shapes or up not in shapes:
            raise ModelError(f"{folder / TENSORS} has only one of the two matrices of {found[1]}.")
        name, rank = _WRAPPERS.sub("model.", found[1]), max((1, *shapes[down][:1]))
        if (layer := re.match(r"model\.layers\.(\d+)", name)) and int(layer[1]) >= len(decoder.layers):
            raise ModelError(f"{misfit} it changes {found[1]}, and the base has {len(decoder.layers)} layers.")
        if name not in sizes:
            strangers.append(up)
        elif (*shapes[down], *shapes[up]) != (rank, *sizes[name], rank):
            raise ModelError(
                f"{misfit} its {found[1]} has matrices of {shapes[down]} and {shapes[up]}, "
                f"and the base's has {sizes[name][0]} inputs and {sizes[name][1]} outputs."
            )
        else:
            parts[name] = AdapterPart(down, up, rank, config.scale(found[1], rank))
    # Training on text leaves a vision tower's matrices at zero, where they change nothing.
    for key, tensor in deserialize((folder / TENSORS).read_bytes()) if strangers else ():
        if key in strangers and bytes(tensor["data"]).strip(b"\0"):
            raise ModelError(
                f"{misfit} it holds {key}. The base has no such projection, or it is in the embeddings, the head, "
                "the experts or the vision tower, which take no adapter."
            )
    if not parts:
        raise ModelError(f"{misfit} it changes none of the base's projections.")
    if layer_count := _layers_short(stated, parts, decoder):
        raise ModelError(f"{misfit} it is for {layer_count} layers, and the base has {len(decoder.layers)}.")
    return Adapter(folder / TENSORS, stamp, parts)


def _check_features(folder: Path, stated: dict[str, Any]) -> None:
    used = [name for name in _UNSUPPORTED if stated.get(name)]
    used += ["peft_type"] if str(stated.get("peft_type") or "LORA").upper() != "LORA" else []
    used += ["init_lora_weights"] if _REWRITES_THE_BASE.match(str(stated.get("init_lora_weights"))) else []
    if used:
        raise ModelError(
            f"The adapter in {folder} has {used[0]} = {stated[used[0]]!r}, and only plain LoRA and rsLoRA are "
            "supported. Merge it into its base with PEFT, and serve the result."
        )


def _layers_short(stated: dict[str, Any], parts: dict[str, AdapterPart], decoder: DecoderConfig) -> int:
    """The layers that it reaches, if it was meant for all and the base has more with the projections that it names."""
    if stated.get("layers_to_transform") is not None or stated.get("exclude_modules"):
        return 0
    reached = 1 + max(int(name.split(".")[2]) if ".layers." in name else -1 for name in parts)
    targets = stated["target_modules"] if isinstance(stated.get("target_modules"), list) else []
    names = (name.split(".") for each in projections(decoder) for name in each.outputs if ".layers." in name)
    return reached if any(int(name[2]) >= reached and name[-1] in targets for name in names) else 0
