"""Architectures that the native decoder lacks, run by transformers under the same scheduler and sampler.

Each sequence has its own forward pass and a cache of transformers', so the scheduler's pages only count memory.
"""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto import modeling_auto

from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.memory.costs import row_bytes
from batching.memory.weights import transformers_bytes
from batching.ops.kernels import REFERENCE_KERNELS
from batching.runtime.device import Device
from batching.runtime.hf.pretrained import copy_out_of_files, load_pretrained
from batching.runtime.load_plan import choose_dtype
from batching.runtime.readout import Readout
from batching.runtime.sampling.sampler import SamplingRunner
from batching.types.backend import LoadContext
from batching.types.memory import Capacity, MemoryCosts
from batching.types.model import ModelInfo
from batching.types.step import StepPlan

log = logging.getLogger(__name__)

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"  # by architecture and version
_LOADERS: list[tuple[Any, Any]] = [
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, transformers.AutoModelForImageTextToText),
]


class TransformersModel:
    """Making one reads no weight, and raises for a model that cannot load."""

    cache_root, has_host_copy = b"", False

    def __init__(self, model: ModelInfo, source: Source, device: Device) -> None:
        self._model, self._source, self._device = model, source, device
        self._type = kind = source.config.get("model_type")
        self._loader: Any = next((loader for types, loader in _LOADERS if kind in types), None)
        if self._loader is None:
            raise ModelError(
                f"Its architecture, {kind!r}, is no language model of transformers {transformers.__version__}, "
                "and no repository's own code is run. Upgrade transformers, or download a model of another family."
            )
        try:
            self._config: Any = transformers.AutoConfig.from_pretrained(source.path, trust_remote_code=False)
        except Exception as error:  # its errors share no base class
            raise ModelError(f"transformers cannot read its config.json: {error}") from None
        text = self._config.get_text_config()
        limit = getattr(text, "max_position_embeddings", None) or model.context_tokens
        has_position_table = not getattr(text, "rope_parameters", None)
        if has_position_table and 0 < limit < model.context_tokens:
            raise ModelError(f"It runs through transformers, where --max-seq-len can be at most {limit}.")
        self._dtype = choose_dtype(model, device, prefers_float16=self._config.dtype == torch.float16)
        self.weight_bytes = transformers_bytes(source, self._dtype.itemsize)
        self.costs = self._costs(self._dtype)
        self.sleep_obstacle = "it runs through transformers" if device.tuned else None
        self._network: Any = None

    def load(self, context: LoadContext) -> None:
        log.warning(
            "SLOW PATH: %s is not a native family, so transformers runs it, one sequence at a time, "
            "without CUDA graphs, a prefix cache or speculation.",
            self._type,
        )
        context.report("Loading weights", 0, 1)
        path = self._source.path
        network = load_pretrained(self._loader, path, path, config=self._config, dtype=self._dtype)
        if self._device.torch.type == "cpu":  # a GPU gets a copy anyway
            copy_out_of_files(network)
        context.report("Loading weights", 1, 1)
        self._network = context.on_device(lambda: network.to(self._device.torch))

    def start(self, capacity: Capacity) -> "TransformersRunner":
        return TransformersRunner(self._network, self._model, capacity, self._device)

    def sleep(self) -> None:
        """Only on a CPU, where the weights stay in place."""

    wake = drop_host_copy = sleep

    def close(self) -> None:
        self._network = None

    def _costs(self, dtype: torch.dtype) -> MemoryCosts:
        """As if every layer had full attention."""
        text, model = self._config.get_text_config(), self._model
        hidden, heads = getattr(text, "hidden_size", 4096), getattr(text, "num_attention_heads", 1)
        keys = (getattr(text, "num_key_value_heads", None) or heads) * (getattr(text, "head_dim", 0) or hidden // heads)
        return MemoryCosts(
            cached_token=2 * getattr(text, "num_hidden_layers", 32) * keys * dtype.itemsize,
            step_token=(48 * hidden + model.vocabulary) * dtype.itemsize,
            row=row_bytes(model.context_tokens, model.vocabulary, dtype.itemsize),
            reuses_prefixes=False,
        )


@dataclass(slots=True)
class _Progress:
    cached_tokens: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # as a keyword argument

    @property
    def takes_chunks(self) -> bool:
        """Only plain attention is sure to. Mamba, for one, forgets its state when it is given several tokens."""
        layers = [layer for cache in self.cache.values() for layer in getattr(cache, "layers", [None])]
        return bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


class TransformersRunner(SamplingRunner):
    slot_bytes = ()  # no kind of its cache can be saved

    def __init__(self, network: Any, model: ModelInfo, capacity: Capacity, device: Device) -> None:
        super().__init__(
            model.vocabulary,
            network.dtype,
            replace(capacity, speculates=False),
            REFERENCE_KERNELS,
            device,
            graphs=False,
        )
        self._network = network
        self._trims_logits = "logits_to_keep" in inspect.signature(network.forward).parameters
        self._scoring: list[torch.Tensor] = []  # the step's logits for the prompt tokens that it scores
        self._progress: dict[int, _Progress] = {}  # by row

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        raise IndexError(kind)

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        raise IndexError(kind)

    def forward(self, plan: StepPlan) -> None:
        for row in plan.vacated_rows:
            del self._progress[row]
        self._begin(plan)
        self._progress |= {admission.row: _Progress() for admission in plan.admissions}
        state, self._sequences = self.rows.state, len(plan.work)
        for index, work in enumerate(plan.work):
            progress, end = self._progress[work.row], work.start + work.tokens
            self._sampled_rows[index], self._places[index] = work.row if work.samples else -1, end
            if progress.cached_tokens and end - progress.cached_tokens > 1 and not progress.takes_chunks:
                if not (work.samples or work.scored):
                    continue
                progress.cached_tokens, progress.cache = 0, {}  # so the whole prompt runs with its last chunk
            tokens = state.tokens[work.row, progress.cached_tokens : end].long()
            trim = {"logits_to_keep": work.tokens if work.scored else 1} if self._trims_logits else {}
            output = self._network(input_ids=tokens[None], use_cache=True, **progress.cache, **trim)
            progress.cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
            progress.cached_tokens = end if progress.cache else 0
            self.logits[index] = output.logits[0, -1, : self.logits.shape[1]]
            if work.scored:
                self._scoring.append(output.logits[0, -work.tokens :, : self.logits.shape[1]][: len(work.scored)])

    def _read_out(self, plan: StepPlan) -> Readout:
        logits, self._scoring = torch.cat(self._scoring), []
        scoring = [replace(work, tokens=len(work.scored)) for work in plan.work]
        return Readout(scoring, logits, lambda logits: logits, self._device)
