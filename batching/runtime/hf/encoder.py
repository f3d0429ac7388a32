"""Embedding models that transformers runs: BERT and its kin. They have no cache, and compute each input whole."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from batching.checkpoint.gguf.checkpoint import GgufCheckpoint
from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.registry.encoder import encoder_size
from batching.runtime.device import Device
from batching.runtime.hf.pretrained import copy_out_of_files, load_pretrained
from batching.runtime.readout import Readout
from batching.types.backend import LoadContext
from batching.types.memory import Capacity
from batching.types.model import ModelInfo
from batching.types.step import StepPlan, StepResult

log = logging.getLogger(__name__)


class EncoderModel:
    """Making one reads no weight, and raises for a model that cannot load."""

    cache_root, has_host_copy, sleep_obstacle = b"", False, None

    def __init__(self, model: ModelInfo, source: Source, device: Device) -> None:
        self._model, self._source, self._device = model, source, device
        size, kind = encoder_size(model, source, device.tuned), source.config.get("model_type")
        self.weight_bytes, self.costs, self._dtype = size.weight_bytes, size.costs, size.dtype
        try:
            self._config = transformers.CONFIG_MAPPING[str(kind)].from_dict(dict(source.config))
            self._loader = transformers.MODEL_MAPPING[type(self._config)]
        except KeyError:
            raise ModelError(
                f"Its architecture, {kind!r}, is not in transformers {transformers.__version__}, and no repository's "
                "own code is run. Upgrade transformers, or download a model of another family."
            ) from None
        self._config.use_cache = False
        self._network: Any = None

    def load(self, context: LoadContext) -> None:
        source, options = self._source, {"config": self._config, "dtype": getattr(torch, self._dtype)}
        context.report("Loading weights", 0, 1)
        if isinstance(source, GgufSource):
            tensors = _dequantized(source, options["dtype"])
            options["add_pooling_layer"] = False  # no file has one, and transformers would warn of it
            self._network = load_pretrained(self._loader, source.path, None, state_dict=tensors, **options)
        else:
            self._network = load_pretrained(self._loader, source.path, source.path, **options)
            copy_out_of_files(self._network)
        del self._source  # it may hold a large vocabulary
        context.report("Loading weights", 1, 1)
        context.on_device(self.wake)
        log.info("%s computes in %s.", self._model.name, self._dtype)

    def start(self, capacity: Capacity) -> "EncoderRunner":
        return EncoderRunner(self._network, capacity, self._device)

    def sleep(self) -> None:
        self._network.to("cpu")

    def wake(self) -> None:
        self._network.to(self._device.torch)

    def drop_host_copy(self) -> None:
        """The weights are in one place at a time."""

    def close(self) -> None:
        self._network = None


def _dequantized(source: GgufSource, dtype: torch.dtype) -> dict[str, Tensor]:
    checkpoint = GgufCheckpoint(source)
    tensors = {name: checkpoint.read(name).to(dtype) for name in source.tensors}
    # A table of one row may be stored as a vector.
    return {name: torch.atleast_2d(each) if "token_type" in name else each for name, each in tensors.items()}


class EncoderRunner:
    slot_bytes = ()

    def __init__(self, network: Any, capacity: Capacity, device: Device) -> None:
        # The scheduler keeps a place for the token that ends a request, which here takes no position.
        self.capacity = replace(capacity, context_tokens=capacity.context_tokens + 1)
        self.asynchronous = device.tuned
        self._network, self._device = network, device
        self._prompts: dict[int, tuple[int, ...]] = {}  # by row; a prompt may be admitted a step before it runs
        self._in_flight: deque[tuple[int, Readout, tuple[Any, Any]]] = deque()

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        raise IndexError(kind)

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        raise IndexError(kind)

    def forward(self, plan: StepPlan) -> None:
        began = self._device.mark()
        self._prompts |= {admission.row: admission.tokens for admission in plan.admissions}
        prompts, states = [self._prompts[work.row] for work in plan.work], dict[int, Tensor]()
        for batch in _batches(prompts, self.capacity.step_tokens):
            states.update(zip(batch, self._encode([prompts[index] for index in batch]), strict=True))
        packed = torch.cat([states[index][: len(prompt)] for index, prompt in enumerate(prompts)])
        readout = Readout(plan.work, packed, torch.nn.Identity(), self._device)
        self._in_flight.append((len(prompts), readout, (began, self._device.mark())))

    def sample(self, plan: StepPlan) -> None:
        """Token 0 ends every request."""

    def collect(self) -> StepResult:
        count, readout, marks = self._in_flight.popleft()
        elapsed_s = self._device.wait_between(*marks)
        return StepResult(((0,),) * count, {}, elapsed_s, *readout.read())

    def close(self) -> None:
        self._network = None

    def _encode(self, prompts: list[tuple[int, ...]]) -> Tensor:
        """[prompts, tokens of the first and longest, hidden]"""
        padded = np.zeros((2, len(prompts), len(prompts[0])), np.int64)
        for row, prompt in enumerate(prompts):
            padded[0, row, : len(prompt)], padded[1, row, : len(prompt)] = prompt, 1
        tokens, mask = self._device.stage(padded).to(self._device.torch, non_blocking=True)
        states: Tensor = self._network(input_ids=tokens, attention_mask=mask).last_hidden_state
        return states


def _batches(prompts: list[tuple[int, ...]], most_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first. With its padding, no batch is larger than a step or twice its own tokens."""
    order = deque(sorted(range(len(prompts)), key=lambda index: -len(prompts[index])))
    while order:
        batch, longest, tokens = list[int](), len(prompts[order[0]]), 0
        while order and (len(batch) + 1) * longest <= min(most_tokens, 2 * (tokens + len(prompts[order[0]]))):
            batch.append(order.popleft())
            tokens += len(prompts[batch[-1]])
        yield batch
