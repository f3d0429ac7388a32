"""A tower's processor and its modules, without weights. Importing transformers takes seconds, so it waits until here.

The first image's preprocessing builds them, on its own thread. That makes no CUDA call, and the device goes on.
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
from batching.vision.checkpoint.stored import StoredTower, plain_name

_BUILDING = threading.Lock()
_MOST_STRETCHED_PIXELS = 64  # across a thin image; past that, its longer side shrinks


class MetaTower(nn.Module):
    def __init__(self, stored: StoredTower) -> None:
        import transformers

        super().__init__()
        spec, config = stored.spec, stored.config
        # The pixels stay bytes, a quarter of the size, until they are on the device.
        options = spec.preprocessing | {"do_rescale": False, "do_normalize": False}
        self.processor = getattr(transformers, f"{spec.processor}ImageProcessorPil")(**options)

        # A stated dtype would become torch's default for a moment, on all threads.
        vision = {key: value for key, value in config["vision_config"].items() if not key.endswith("dtype")}
        text = {"hidden_size": stored.hidden, "num_hidden_layers": 6}
        text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        text |= {"rms_norm_eps": config.get("text_config", {}).get("rms_norm_eps", 1e-6)}  # Mistral's projector's too
        own = {key: value for key, value in config.items() if not key.endswith(("dtype", "_config"))}
        described = getattr(transformers, f"{spec.wrapper}Config")(**own, vision_config=vision, text_config=text)
        with torch.device("meta"):
            self.model = getattr(transformers, f"{spec.wrapper}Model")(described).eval()
        for name in dict(self.model.named_children()).keys() - set(spec.modules):
            delattr(self.model, name)

        self.shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        for name, shape in self.shapes.items():
            if plain_name(name) not in stored.tensors or stored.tensors[plain_name(name)].size != shape.numel():
                raise ModelError(f"its files have no {plain_name(name)} of shape {tuple(shape)}")
        # No file has such buffers as RoPE's frequencies.
        self.computed = {name: each for name, each in self.named_buffers() if name not in self.shapes}
        for name, hollow in self.computed.items():
            owner, _, leaf = name.rpartition(".")
            self.computed[name] = torch.empty(hollow.shape, dtype=hollow.dtype)
            self.get_submodule(owner).register_buffer(leaf, self.computed[name], persistent=False)
        self.model.initialize_weights()

    def forward(self, **inputs: Tensor) -> Any:
        if self.model.config.model_type == "mistral3":
            return [self._mistral_features(**inputs)]
        return self.model.get_image_features(**inputs, return_dict=True).pooler_output

    def _mistral_features(self, pixel_values: Tensor, image_sizes: Tensor) -> Any:
        """Its `get_image_features` squeezes away the axis of the tokens when there is only one, and then fails."""
        states = self.model.vision_tower(pixel_values, image_sizes=image_sizes, output_hidden_states=True).hidden_states
        layers = self.model.config.vision_feature_layer
        chosen = [states[layer][0] for layer in ([layers] if isinstance(layers, int) else layers)]
        return self.model.multi_modal_projector(torch.cat(chosen, dim=-1), image_sizes)


_built = lru_cache(maxsize=64)(MetaTower)


def meta_tower_of(stored: StoredTower) -> MetaTower:
    with _BUILDING:
        try:
            return _built(stored)
        except Exception as error:  # transformers raises many kinds
            raise ModelError(f"The model's vision tower cannot be built, so it takes only text: {error}") from None


def preprocess(stored: StoredTower, picture: Picture) -> Mapping[str, Any]:
    """It blocks."""
    picture = _thickened(picture, max(1, stored.spec.most_aspect))
    try:
        results = meta_tower_of(stored).processor(images=[picture], return_tensors="np")
    except ValueError as error:
        raise InvalidRequest(f"the model's processor refuses it: {error}") from None
    return {**results, "pixel_values": np.ascontiguousarray(results["pixel_values"], np.uint8)}


def _thickened(picture: Picture, most_aspect: int) -> Picture:
    """A picture that is too thin for the processor is stretched, so that all of it is still seen."""
    short, long = sorted(picture.size)
    if long <= most_aspect * short:
        return picture
    short = min(math.ceil(long / most_aspect), max(short, _MOST_STRETCHED_PIXELS))
    long = min(long, most_aspect * short)
    return picture.resize((long, short) if picture.width > picture.height else (short, long))
