"""Runs a vision tower. Its weights live among the decoder's, and are passed to a model on the meta device."""

import torch
from torch import Tensor

from batching.checkpoint.gguf.checkpoint import read_dense
from batching.errors import ModelError
from batching.ops.matmul.base import MatmulTarget
from batching.types.backend import LoadContext
from batching.types.request import Image
from batching.vision.checkpoint.stored import StoredTower, TowerTensor, canonical_name
from batching.vision.meta_tower import meta_tower_of


class VisionTower:
    """A VisionTower holds a vision tower's weights on the device, and turns an image's pixels into embeddings."""

    def __init__(self, stored: StoredTower, target: MatmulTarget, context: LoadContext) -> None:
        self.stored = stored
        self._device = target.device
        self._dtype = target.dtype
        self._weights: dict[str, Tensor] = {}

        def to_device(tensor: Tensor) -> Tensor:
            return context.on_device(lambda: target.keep(tensor))

        for done, (name, tensor) in enumerate(stored.tensors.items()):
            context.report("Loading the vision tower", done, len(stored.tensors))
            self._weights[name] = to_device(self._read(tensor).to(target.dtype))
        context.report("Loading the vision tower", len(stored.tensors), len(stored.tensors))
        statistics = [stored.spec.preprocessing.get(key, [0.5] * 3) for key in ("image_mean", "image_std")]
        self._mean, self._std = to_device(255 * torch.tensor(statistics, dtype=torch.float32)[:, :, None])

    def __call__(self, image: Image) -> Tensor:
        """[tokens, output_width]. It waits for the device, as transformers reads sizes from it."""
        meta_tower = meta_tower_of(self.stored)
        tensors = {name: self._weights[canonical_name(name)].view(shape) for name, shape in meta_tower.shapes.items()}
        tensors |= {name: buffer.to(self._device) for name, buffer in meta_tower.computed_buffers.items()}
        inputs = {name: torch.from_numpy(array).to(self._device) for name, array in image.inputs.items()}
        inputs["pixel_values"] = self._normalize(inputs["pixel_values"])
        outputs = torch.func.functional_call(meta_tower, tensors, kwargs=inputs)
        embeddings = torch.cat([output.reshape(-1, self.stored.output_width) for output in outputs])
        expected = sum(len(span) for span in image.spans)
        if len(embeddings) != expected:
            raise ModelError(f"it gave {len(embeddings)} embeddings for {expected} tokens")
        if not embeddings.isfinite().all():
            raise ModelError(f"its embeddings are not finite in {str(self._dtype).removeprefix('torch.')}")
        return embeddings

    def _normalize(self, pixels: Tensor) -> Tensor:
        """They are whole images or rows of patches. Channels whose statistics differ come one after another."""
        channel_size = pixels.shape[-2:].numel() if pixels.dim() > 3 else pixels.shape[-1] // 3
        by_channel = pixels.view(-1, 3, channel_size)
        normalized: Tensor = (by_channel - self._mean).div_(self._std)
        return normalized.view(pixels.shape).to(self._dtype)

    def _read(self, tensor: TowerTensor) -> Tensor:
        parts = [read_dense(part) for part in tensor.stored]
        conversion = tensor.conversion
        whole = torch.cat(parts) if conversion.stack_axis is None else torch.stack(parts, dim=conversion.stack_axis)
        if conversion.undo:
            whole = conversion.undo(whole, self.stored.config["vision_config"]).contiguous()
        return whole
