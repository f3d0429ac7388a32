"""Puts images into a step: their embeddings, their positions for RoPE, and how far ahead their tokens see."""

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

# The columns of a token's marks. The last three shift its position in time, height and width.
_IN_IMAGE, _AHEAD, _SHIFTS, _COLUMNS = 0, 1, slice(2, 5), 5


class Overlaid(NamedTuple):
    tokens: Tensor
    x: Tensor
    horizons: Tensor | None = None  # as `Batch` has them, for the layers that look both ways
    rope_positions: Tensor | None = None  # as `Placement` has them


class Staged(NamedTuple):
    has_images: bool
    failures: dict[int, BatchingError]  # by index of the Work, whose results are to be discarded


@dataclass(slots=True)
class _Prompt:
    images: tuple[Image, ...]
    marks: NDArray[np.int32]  # [tokens up to the end of its last image, _COLUMNS]
    computed_tokens: int


class ImageOverlay:
    """Its buffers never move, so graphs can refer to them.

    In M-RoPE an image takes as many positions as its longer side has tokens. That leaves all later tokens with one
    offset, which their row holds. The tokens up to there bring shifts on top of it.
    """

    def __init__(self, decoder: Decoder, capacity: Capacity, device: Device) -> None:
        assert decoder.tower
        self._tower, self._device = decoder.tower, device
        self._prompts: dict[int, _Prompt] = {}  # by row, until its last image is computed
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()  # the tower's results, by digest
        heads, rope = next(iter(decoder.ropes.items()))
        sections = heads.rope.get("mrope_section")
        self.rope_pairs = len(rope.frequencies) if sections else 0  # that can each have a position of their own
        with device.torch:
            self._x = torch.zeros(capacity.step_tokens, decoder.config.hidden, dtype=decoder.embeddings.dtype)
            self._marks = torch.zeros(capacity.step_tokens, _COLUMNS, dtype=torch.int32)
            self._offsets = torch.zeros(capacity.rows + 1, dtype=torch.int32)
            self._axes = torch.tensor(_axes(sections, len(rope.frequencies))) if sections else None

    def stage(self, plan: StepPlan) -> Staged:
        """Run the tower and fill the buffers, if the step needs them."""
        for row in plan.vacated_rows:
            self._prompts.pop(row, None)
        for admission in plan.admissions:
            self._admit(admission)
        if not self._prompts or not any(work.row in self._prompts for work in plan.work):
            return Staged(False, {})
        marks, first = np.zeros(self._marks.shape, np.int32), 0
        failures: dict[int, BatchingError] = {}
        for index, work in enumerate(plan.work):
            if prompt := self._prompts.get(work.row):
                chunk = range(prompt.computed_tokens, min(prompt.computed_tokens + work.tokens, len(prompt.marks)))
                failure = self._copy_all(prompt.images, chunk, first)
                if failure:
                    failures[index] = failure
                else:
                    marks[first : first + len(chunk)] = prompt.marks[chunk.start : chunk.stop]
                prompt.computed_tokens = chunk.stop
                if failure or chunk.stop == len(prompt.marks):
                    del self._prompts[work.row]
            first += work.tokens
        self._marks.copy_(self._device.stage(marks), non_blocking=True)
        return Staged(True, failures)

    def apply(self, tokens: Tensor, x: Tensor, rows: Tensor, positions: Tensor, staged: bool) -> Overlaid:
        """This part runs inside the step's graph."""
        turned = None if self._axes is None else positions + self._offsets.index_select(0, rows)
        if not staged:
            return Overlaid(tokens, x, None, turned)
        marks = self._marks[: len(tokens)]
        if turned is not None and self._axes is not None:
            turned = turned[:, None] + marks[:, _SHIFTS].index_select(1, self._axes)
        in_image = marks[:, _IN_IMAGE] > 0
        x = torch.where(in_image[:, None], self._x[: len(x)], x)
        return Overlaid(
            tokens.masked_fill(in_image, self._tower.stored.blank_token), x, positions + marks[:, _AHEAD], turned
        )

    def _admit(self, admission: Admission) -> None:
        images, offset = admission.request.images, 0
        marks = np.zeros((images[-1].places[-1].stop if images else 0, _COLUMNS), np.int32)
        for image in images:
            for place in image.places:
                own, index = marks[place.start : place.stop], np.arange(len(place))
                own[:, _IN_IMAGE], own[:, _AHEAD] = 1, index[::-1]
                if self._axes is not None:
                    grid = np.stack((0 * index, *np.divmod(index, self._tower.columns(image))), axis=1)
                    own[:, _SHIFTS] = offset + grid - index[:, None]
                    marks[place.stop :, _SHIFTS] = offset = offset + int(grid.max()) + 1 - len(place)
        if self._axes is not None:
            marks[:, _SHIFTS] -= offset
            self._offsets[admission.row].fill_(offset)
        self._prompts.pop(admission.row, None)
        if admission.computed_tokens < len(marks):
            self._prompts[admission.row] = _Prompt(images, marks, admission.computed_tokens)

    def _copy_all(self, images: tuple[Image, ...], chunk: range, first: int) -> InvalidRequest | None:
        """What goes wrong with one request's image ends that request, and not the step."""
        for number, image in enumerate(images, 1):
            try:
                self._copy(image, chunk, first)
            except Exception as error:  # transformers raises many kinds
                if is_out_of_memory(error):  # the engine then makes room, and runs the step again
                    raise
                log.exception("The vision tower failed on an image.")
                problem = f"Image {number} cannot be used: the model's vision tower failed on it ({error})."
                return InvalidRequest(f"messages: {problem}", "messages")
        return None

    def _copy(self, image: Image, chunk: range, first: int) -> None:
        """The image's share of a chunk of the prompt, which starts at the step's token `first`."""
        before = 0
        for place in image.places:
            if count := len(both := range(max(place.start, chunk.start), min(place.stop, chunk.stop))):
                source = self._embeddings(image).narrow(0, before + both.start - place.start, count)
                self._x.narrow(0, first + both.start - chunk.start, count).copy_(source)
            before += len(place)

    def _embeddings(self, image: Image) -> Tensor:
        """Kept for the image's next chunk, and for another question that resumes a few tokens before its end."""
        recent = self._recent
        if image.digest not in recent:
            recent[image.digest] = self._tower(image)
            while len(recent) > 1 and sum(map(len, recent.values())) > self._tower.stored.kept_tokens:
                recent.popitem(last=False)
        recent.move_to_end(image.digest)
        return recent[image.digest]


def _axes(sections: list[int], pairs: int) -> list[int]:
    """Time, height and width take turns at the pairs of a head. Time gets those that the other two have no use for."""
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
