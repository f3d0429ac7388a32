"""A tower's image processor, and its modules on the meta device.

Importing transformers takes seconds, so the first image's preprocessing builds them, on its own thread. That makes no
CUDA call, and the device goes on.
"""

import math
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL.Image import Image as Picture
from torch import Tensor, nn

from batching.errors import InvalidRequest, ModelError
from batching.vision.checkpoint.stored import StoredTower, canonical_name
from batching.vision.spec import Json

_BUILD_LOCK = threading.Lock()
_MAX_STRETCHED_PIXELS = 64  # across a thin image; past that, its longer side shrinks


class MetaTower(nn.Module):
    """A MetaTower is transformers' model of a vision tower without weights. Each call is given them."""

    def __init__(self, stored: StoredTower) -> None:
        import transformers

        super().__init__()
        spec = stored.spec
        self._embed = spec.embed
        # The pixels stay bytes, a quarter of the size, until they are on the device.
        options = spec.preprocessing | {"do_rescale": False, "do_normalize": False}
        self.processor = getattr(transformers, f"{spec.processor_class}ImageProcessorPil")(**options)

        config = getattr(transformers, f"{spec.model_class}Config")(**_config_arguments(stored))
        with torch.device("meta"):
            self.model = getattr(transformers, f"{spec.model_class}Model")(config).eval()
        for name in dict(self.model.named_children()).keys() - set(spec.modules):
            delattr(self.model, name)

        self.shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        for name, shape in self.shapes.items():
            tensor = stored.tensors.get(canonical_name(name))
            if tensor is None or tensor.numel != shape.numel():
                raise ModelError(f"its files have no {canonical_name(name)} of shape {tuple(shape)}")
        self.computed_buffers = self._compute_buffers()

    def _compute_buffers(self) -> dict[str, Tensor]:
        """No file has such buffers as RoPE's frequencies, so transformers fills them in on the host."""
        buffers = {
            name: torch.empty(meta_buffer.shape, dtype=meta_buffer.dtype)
            for name, meta_buffer in self.named_buffers()
            if name not in self.shapes
        }
        for name, buffer in buffers.items():
            module, _, attribute = name.rpartition(".")
            self.get_submodule(module).register_buffer(attribute, buffer, persistent=False)
        self.model.initialize_weights()
        return buffers

    def forward(self, **inputs: Tensor) -> Any:
        if self._embed:
            return self._embed(self.model, inputs, torch.cat)
        return self.model.get_image_features(**inputs, return_dict=True).pooler_output


def _config_arguments(stored: StoredTower) -> Json:
    """The model's config, with a minimal decoder that is then deleted."""
    config = stored.config
    # A stated dtype would become torch's default for a moment, on all threads.
    arguments = {key: value for key, value in config.items() if not key.endswith(("dtype", "_config"))}
    vision_config = {key: value for key, value in config["vision_config"].items() if not key.endswith("dtype")}
    text_config = {
        "hidden_size": stored.hidden,
        "num_hidden_layers": 6,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "rms_norm_eps": config.get("text_config", {}).get("rms_norm_eps", 1e-6),  # a projector may use it too
    }
    return arguments | {"vision_config": vision_config, "text_config": text_config}


_cached_meta_tower = lru_cache(maxsize=64)(MetaTower)


def meta_tower_of(stored: StoredTower) -> MetaTower:
    with _BUILD_LOCK:
        try:
            return _cached_meta_tower(stored)
        except Exception as error:  # transformers raises many kinds
            raise ModelError(f"The model's vision tower cannot be built, so it takes only text: {error}") from None


def preprocess(stored: StoredTower, picture: Picture) -> Mapping[str, Any]:
    """Runs the model's image processor. It blocks."""
    picture = _limit_aspect_ratio(picture, max(1, stored.spec.max_aspect_ratio))
    if stored.spec.resize:
        picture = stored.spec.resize(picture)
    try:
        processed = meta_tower_of(stored).processor(images=[picture], return_tensors="np")
    except ValueError as error:
        raise InvalidRequest(f"the model's processor refuses it: {error}") from None
    return {**processed, "pixel_values": np.ascontiguousarray(processed["pixel_values"], np.uint8)}


def _limit_aspect_ratio(picture: Picture, max_ratio: int) -> Picture:
    """A picture that is too thin for the processor is stretched, so that all of it is still seen."""
    short, long = sorted(picture.size)
    if long <= max_ratio * short:
        return picture
    short = min(math.ceil(long / max_ratio), max(short, _MAX_STRETCHED_PIXELS))
    long = min(long, max_ratio * short)
    return picture.resize((long, short) if picture.width > picture.height else (short, long))
