"""A tower's weights, which live among the decoder's and are lent to its skeleton for each image."""

import torch
from torch import Tensor

from batching.checkpoint.gguf.checkpoint import read_dense
from batching.errors import ModelError
from batching.ops.matmul.base import Target
from batching.types.backend import LoadContext
from batching.types.request import Image
from batching.vision.checkpoint.stored import Pieces, StoredTower, plain_name
from batching.vision.meta_tower import meta_tower_of


class Tower:
    def __init__(self, stored: StoredTower, target: Target, context: LoadContext) -> None:
        self.stored, self._device, self._dtype = stored, target.device, target.dtype
        self._weights: dict[str, Tensor] = {}

        def keep(tensor: Tensor) -> Tensor:
            return context.on_device(lambda: target.keep(tensor))

        for done, (name, pieces) in enumerate(stored.tensors.items()):
            context.report("Loading the vision tower", done, len(stored.tensors))
            self._weights[name] = keep(self._restore(pieces).to(target.dtype))
        context.report("Loading the vision tower", len(stored.tensors), len(stored.tensors))
        colours = [stored.spec.preprocessing.get(key, [0.5] * 3) for key in ("image_mean", "image_std")]
        self._mean, self._deviation = keep(255 * torch.tensor(colours, dtype=torch.float32)[:, :, None])

    def columns(self, image: Image) -> int:
        """Of the grid of its embeddings, for M-RoPE."""
        return int(image.inputs["image_grid_thw"][0, 2] // self.stored.spec.preprocessing["merge_size"])

    def __call__(self, image: Image) -> Tensor:
        """[tokens, hidden]. It waits for the device, as transformers reads sizes from it."""
        meta_tower = meta_tower_of(self.stored)
        tensors = {name: self._weights[plain_name(name)].view(shape) for name, shape in meta_tower.shapes.items()}
        tensors |= {name: buffer.to(self._device) for name, buffer in meta_tower.computed.items()}
        inputs = {name: torch.from_numpy(array).to(self._device) for name, array in image.inputs.items()}
        pixels = inputs["pixel_values"]  # whole images or rows of patches; colours that differ come one after another
        by_colour = pixels.view(-1, 3, pixels.shape[-2:].numel() if pixels.dim() > 3 else pixels.shape[-1] // 3)
        inputs["pixel_values"] = (by_colour - self._mean).div_(self._deviation).view(pixels.shape).to(self._dtype)
        parts = torch.func.functional_call(meta_tower, tensors, kwargs=inputs)
        embeddings = torch.cat([part.reshape(-1, self.stored.hidden) for part in parts])
        expected = sum(map(len, image.places))
        if len(embeddings) != expected:
            raise ModelError(f"it gave {len(embeddings)} embeddings for {expected} tokens")
        if not embeddings.isfinite().all():
            raise ModelError(f"its embeddings are not finite in {str(self._dtype).removeprefix('torch.')}")
        return embeddings

    def _restore(self, pieces: Pieces) -> Tensor:
        parts = [read_dense(each) for each in pieces.stored]
        whole = torch.stack(parts, dim=2) if pieces.change == "split by frame" else torch.cat(parts)
        match pieces.change:
            case "plus one":
                return whole.float() - 1
            case "channels first":
                return whole.permute(0, 2, 3, 1).contiguous()
            case "pairs adjacent":
                heads = self.stored.config["vision_config"]["num_attention_heads"]
                return whole.view(heads, -1, 2, whole.shape[1]).transpose(1, 2).contiguous()
        return whole
