"""Merges images into a step: their embeddings, their M-RoPE positions, and how far ahead their tokens attend."""

import logging
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batching.errors import BatchingError, InvalidRequest, is_out_of_memory
from batching.layers.decoder import Decoder
from batching.runtime.device import Device
from batching.types.memory import Capacity
from batching.types.request import Image
from batching.types.step import Admission, StepPlan

log = logging.getLogger(__name__)

# The columns of a token's image metadata.
_IS_IMAGE = 0
_TOKENS_AHEAD = 1  # how many later tokens belong to the same run of an image's embeddings
_POSITION_SHIFTS = slice(2, 5)  # for M-RoPE: in time, height and width
_NUM_COLUMNS = 5


class Overlaid(NamedTuple):
    """An Overlaid holds the decoder's inputs for a step, with the images merged in."""

    tokens: Tensor
    x: Tensor  # the embeddings
    horizons: Tensor | None = None  # the last position that each token attends to, in bidirectional layers
    rope_positions: Tensor | None = None  # only with M-RoPE: [tokens], or [tokens, pairs]
    deepstack: Tensor | None = None  # [tokens, layers, hidden], with zeros for text


class StagedImages(NamedTuple):
    """A StagedImages says what `ImageOverlay.stage` found in a step."""

    has_images: bool
    failures: dict[int, BatchingError]  # by index in the plan's work, whose results are to be discarded


@dataclass(slots=True)
class _ImagePrompt:
    """An _ImagePrompt is a prompt whose last image has not been prefilled yet."""

    images: tuple[Image, ...]
    metadata: NDArray[np.int32]  # [tokens up to the end of its last image, _NUM_COLUMNS]
    computed_tokens: int


class ImageOverlay:
    """An ImageOverlay runs the vision tower, and puts its embeddings in the place of the image tokens' own.

    Its buffers never move, so CUDA graphs can refer to them.

    In M-RoPE an image takes as many positions as its longer side has tokens. That leaves all later tokens with one
    offset, which is kept for each row. The tokens up to there have shifts of their own on top of it.
    """

    def __init__(self, decoder: Decoder, capacity: Capacity, device: Device) -> None:
        assert decoder.tower
        self._tower = decoder.tower
        self._device = device
        self._prompts: dict[int, _ImagePrompt] = {}  # by row
        self._encoder_cache: OrderedDict[bytes, Tensor] = OrderedDict()  # the tower's latest results, by image hash
        heads, rope = next(iter(decoder.ropes.items()))
        sections = heads.rope.get("mrope_section")
        self.rope_pairs = len(rope.frequencies) if sections else 0  # that can each have a position of their own
        with device.torch:
            # A token's embedding, and then its DeepStack features.
            shape = capacity.step_tokens, 1 + decoder.config.deepstack_layers, decoder.config.hidden
            self._embeddings = torch.zeros(shape, dtype=decoder.embeddings.dtype)
            self._metadata = torch.zeros(capacity.step_tokens, _NUM_COLUMNS, dtype=torch.int32)
            self._mrope_offsets = torch.zeros(capacity.rows + 1, dtype=torch.int32)
            self._mrope_axes = torch.tensor(_mrope_axes(sections, self.rope_pairs)) if sections else None

    def stage(self, plan: StepPlan) -> StagedImages:
        """Runs the tower and fills the buffers, if the step needs them."""
        for row in plan.vacated_rows:
            self._prompts.pop(row, None)
        for admission in plan.admissions:
            self._admit(admission)
        if not self._prompts or not any(work.row in self._prompts for work in plan.work):
            return StagedImages(has_images=False, failures={})

        metadata = np.zeros(self._metadata.shape, np.int32)
        self._embeddings[:, 1:].zero_()
        failures: dict[int, BatchingError] = {}
        batch_offset = 0
        for index, work in enumerate(plan.work):
            if prompt := self._prompts.get(work.row):
                chunk = range(prompt.computed_tokens, min(prompt.computed_tokens + work.tokens, len(prompt.metadata)))
                failure = self._stage_images(prompt.images, chunk, batch_offset)
                if failure:
                    failures[index] = failure
                else:
                    metadata[batch_offset : batch_offset + len(chunk)] = prompt.metadata[chunk.start : chunk.stop]
                prompt.computed_tokens = chunk.stop
                if failure or chunk.stop == len(prompt.metadata):
                    del self._prompts[work.row]
            batch_offset += work.tokens + len(work.draft)
        self._metadata.copy_(self._device.stage(metadata), non_blocking=True)
        return StagedImages(has_images=True, failures=failures)

    def apply(self, tokens: Tensor, x: Tensor, rows: Tensor, positions: Tensor, has_images: bool) -> Overlaid:
        """This part runs inside the step's CUDA graph."""
        metadata = self._metadata[: len(tokens)] if has_images else None
        rope_positions = self._mrope_positions(rows, positions, metadata)
        if metadata is None:
            return Overlaid(tokens, x, rope_positions=rope_positions)
        is_image = metadata[:, _IS_IMAGE] > 0
        return Overlaid(
            tokens=tokens.masked_fill(is_image, self._tower.stored.pad_token),
            x=torch.where(is_image[:, None], self._embeddings[: len(x), 0], x),
            horizons=positions + metadata[:, _TOKENS_AHEAD],
            rope_positions=rope_positions,
            deepstack=self._embeddings[: len(x), 1:],
        )

    def _mrope_positions(self, rows: Tensor, positions: Tensor, metadata: Tensor | None) -> Tensor | None:
        if self._mrope_axes is None:
            return None
        shifted = positions + self._mrope_offsets.index_select(0, rows)
        if metadata is None:
            return shifted
        return shifted[:, None] + metadata[:, _POSITION_SHIFTS].index_select(1, self._mrope_axes)

    def _admit(self, admission: Admission) -> None:
        images = admission.request.images
        end = images[-1].spans[-1].stop if images else 0
        metadata = np.zeros((end, _NUM_COLUMNS), np.int32)
        for image in images:
            for span in image.spans:
                metadata[span.start : span.stop, _IS_IMAGE] = 1
                metadata[span.start : span.stop, _TOKENS_AHEAD] = np.arange(len(span))[::-1]
        if self._mrope_axes is not None:
            offset = self._fill_position_shifts(metadata[:, _POSITION_SHIFTS], images)
            self._mrope_offsets[admission.row].fill_(offset)
        self._prompts.pop(admission.row, None)
        if admission.computed_tokens < end:
            self._prompts[admission.row] = _ImagePrompt(images, metadata, admission.computed_tokens)

    def _fill_position_shifts(self, shifts: NDArray[np.int32], images: tuple[Image, ...]) -> int:
        """Returns the offset of the tokens after the last image. The shifts are relative to that."""
        grid_columns = self._tower.stored.spec.grid_columns
        offset = 0
        for image in images:
            assert grid_columns
            for span in image.spans:
                index = np.arange(len(span))
                row, column = np.divmod(index, grid_columns(image.inputs))
                grid = np.stack((np.zeros_like(index), row, column), axis=1)
                shifts[span.start : span.stop] = offset + grid - index[:, None]
                positions_taken = int(grid.max()) + 1
                offset += positions_taken - len(span)
                shifts[span.stop :] = offset
        shifts -= offset
        return offset

    def _stage_images(self, images: tuple[Image, ...], chunk: range, batch_offset: int) -> InvalidRequest | None:
        """What goes wrong with one request's image ends that request, and not the step."""
        for number, image in enumerate(images, 1):
            try:
                self._copy_embeddings(image, chunk, batch_offset)
            except Exception as error:  # transformers raises many kinds
                if is_out_of_memory(error):  # the engine then makes room, and runs the step again
                    raise
                log.exception("The vision tower failed on an image.")
                problem = f"Image {number} cannot be used: the model's vision tower failed on it ({error})."
                return InvalidRequest(f"messages: {problem}", "messages")
        return None

    def _copy_embeddings(self, image: Image, chunk: range, batch_offset: int) -> None:
        """Copies the image's share of a chunk of the prompt, which starts at the step's token `batch_offset`."""
        image_offset = 0
        for span in image.spans:
            overlap = range(max(span.start, chunk.start), min(span.stop, chunk.stop))
            if overlap:
                source = self._encode(image).narrow(0, image_offset + overlap.start - span.start, len(overlap))
                target = self._embeddings.narrow(0, batch_offset + overlap.start - chunk.start, len(overlap))
                target.flatten(1).copy_(source)
            image_offset += len(span)

    def _encode(self, image: Image) -> Tensor:
        """Cached for the image's next chunk, and for another question that resumes a few tokens before its end."""
        cache = self._encoder_cache
        if image.digest not in cache:
            cache[image.digest] = self._tower(image)
            while len(cache) > 1 and sum(map(len, cache.values())) > self._tower.stored.encoder_cache_tokens:
                cache.popitem(last=False)
        cache.move_to_end(image.digest)
        return cache[image.digest]


def _mrope_axes(sections: list[int], pairs: int) -> list[int]:
    """Time, height and width are interleaved over a head's pairs. Time also gets those that the other two leave."""
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
