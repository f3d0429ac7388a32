"""The records that a family's `FAMILY` lists. The last, GgufArchitecture, is in `checkpoint/gguf/architecture.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batching.layers.draft_specs import DraftSpec
from batching.layers.specs import DecoderConfig
from batching.vision.checkpoint.gguf_spec import GgufTower
from batching.vision.spec import TowerSpec

Json = dict[str, Any]


class NeedsTransformers(Exception):
    """A family's `build_decoder` raises NeedsTransformers for a variant that the native decoder has no block for."""


@dataclass(frozen=True, slots=True)
class LanguageModel:
    """A LanguageModel says how the native decoder runs the models of one `model_type`, in any file format."""

    model_type: str
    build_decoder: Callable[[Json], DecoderConfig]  # from config.json, with the defaults filled in
    defaults: Json = field(default_factory=dict)  # transformers' own, for what published files leave out
    context_includes_rope_factor: bool = False  # max_position_embeddings is not to be multiplied by it
    # In safetensors its experts are [experts, inputs, outputs], and gate and up alternate in gate_up_proj.
    interleaved_experts: bool = False
    # From config.json, why transformers' model cannot train on top of the served layers, if it cannot.
    training_obstacle: Callable[[Json], str | None] = lambda config: None


@dataclass(frozen=True, slots=True)
class VisionLanguageModel:
    """A VisionLanguageModel is a `model_type` that wraps a language model and a vision tower."""

    model_type: str
    text_model_type: str  # unless `text_config` names another
    tied_head: bool  # unless config.json says otherwise
    # From config.json, the image processor's config and --max-image-tokens. Without it the model takes only text.
    build_tower: Callable[[Json, Json, int], TowerSpec] | None = None
    gguf: GgufTower | None = None


@dataclass(frozen=True, slots=True)
class Assistant:
    """An Assistant is a `model_type` that cannot write text alone, and only drafts tokens for another model."""

    model_type: str
    build_spec: Callable[[Json, DecoderConfig], DraftSpec]  # from config.json, and the model that it drafts for
    defaults: Json = field(default_factory=dict)
