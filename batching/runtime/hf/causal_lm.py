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
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto import modeling_auto

from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.memory.costs import row_bytes
from batching.memory.weights import transformers_bytes
from batching.ops.kernels import REFERENCE_KERNELS
from batching.runtime.cuda_graphs import GraphCache
from batching.runtime.device import Device
from batching.runtime.hf.pretrained import copy_out_of_files, load_pretrained
from batching.runtime.load_plan import choose_dtype
from batching.runtime.prompt_outputs import PromptOutputs
from batching.runtime.sampling.sampler import Sampler
from batching.types.backend import LoadContext
from batching.types.memory import Capacity, MemoryCosts
from batching.types.model import ModelInfo
from batching.types.step import ScheduledTokens, StepPlan, StepResult

log = logging.getLogger(__name__)

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"  # by architecture and version
_LOADERS: list[tuple[Any, Any]] = [
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, transformers.AutoModelForImageTextToText),
]


class TransformersModel:
    """A TransformersModel is a causal language model whose network is transformers' own.

    Making one reads no weight, and raises for a model that cannot load.
    """

    cache_root = b""
    has_host_copy = False

    def __init__(self, model: ModelInfo, source: Source, device: Device) -> None:
        self._model = model
        self._source = source
        self._device = device
        self._type = source.config.get("model_type")
        self._loader: Any = next((loader for types, loader in _LOADERS if self._type in types), None)
        if self._loader is None:
            raise ModelError(
                f"Its architecture, {self._type!r}, is no language model of transformers {transformers.__version__}, "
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
        self.sleep_obstacle = "it runs through transformers" if device.is_gpu else None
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
        text = self._config.get_text_config()
        model = self._model
        hidden = getattr(text, "hidden_size", 4096)
        heads = getattr(text, "num_attention_heads", 1)
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        head_dim = getattr(text, "head_dim", 0) or hidden // heads
        return MemoryCosts(
            cached_token=2 * getattr(text, "num_hidden_layers", 32) * kv_heads * head_dim * dtype.itemsize,
            step_token=(48 * hidden + model.vocab_size) * dtype.itemsize,
            row=row_bytes(model.context_tokens, model.vocab_size, dtype.itemsize),
            reuses_prefixes=False,
        )


@dataclass(slots=True)
class _SequenceCache:
    """A SequenceCache is transformers' cache of one sequence."""

    tokens: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)  # the cache, under the name that the network takes it by

    @property
    def allows_chunked_prefill(self) -> bool:
        """Only plain attention is sure to. Mamba, for one, forgets its state when it is given several tokens."""
        layers = [layer for cache in self.arguments.values() for layer in getattr(cache, "layers", [None])]
        return bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


class TransformersRunner:
    """A TransformersRunner calls the network once for each sequence of a step, and gives the logits to its Sampler."""

    slot_bytes = ()  # no kind of its cache can be saved

    def __init__(self, network: Any, model: ModelInfo, capacity: Capacity, device: Device) -> None:
        self.capacity = replace(capacity, speculates=False)
        self.asynchronous = device.is_gpu
        self.kernels = REFERENCE_KERNELS
        self.graphs = GraphCache(device, enabled=False)
        self.sampler = Sampler(model.vocab_size, network.dtype, self.capacity, self.kernels, device, self.graphs)
        self.logits = self.sampler.logits
        self._network = network
        self._device = device
        self._trims_logits = "logits_to_keep" in inspect.signature(network.forward).parameters
        self._caches: dict[int, _SequenceCache] = {}  # by row
        self._prompt_logits: list[Tensor] = []  # of the step, for its prompt logprobs

    def forward(self, plan: StepPlan) -> None:
        for row in plan.vacated_rows:
            del self._caches[row]
        self.sampler.begin_step(plan)
        for admission in plan.admissions:
            self._caches[admission.row] = _SequenceCache()
        for index, work in enumerate(plan.work):
            self.sampler.sample_rows[index] = work.row if work.samples else -1
            self.sampler.sample_positions[index] = work.start + work.tokens
            logits = self._forward_sequence(work)
            if logits is None:
                continue
            self.logits[index] = logits[-1]
            if work.prompt_logprob_tokens:
                self._prompt_logits.append(logits[-work.tokens :][: len(work.prompt_logprob_tokens)])

    def sample(self, plan: StepPlan) -> None:
        prompt_outputs = None
        if plan.needs_hidden_states:
            logits = torch.cat(self._prompt_logits)
            self._prompt_logits = []
            scored = [replace(work, tokens=len(work.prompt_logprob_tokens)) for work in plan.work]
            prompt_outputs = PromptOutputs(scored, logits, torch.nn.Identity(), self._device)
        self.sampler.sample(plan, len(plan.work), prompt_outputs, forward_failures={})

    def collect(self) -> StepResult:
        return self.sampler.collect()

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        raise IndexError(kind)

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        raise IndexError(kind)

    def close(self) -> None:
        self._device.drop_graphs()
        vars(self).clear()  # whoever still refers to this runner holds no memory through it

    def _forward_sequence(self, work: ScheduledTokens) -> Tensor | None:
        """The logits of at least the last token. None for a prefill chunk that is put off."""
        cache = self._caches[work.row]
        end = work.start + work.tokens
        continues_prefill = cache.tokens > 0 and end - cache.tokens > 1
        if continues_prefill and not cache.allows_chunked_prefill:
            if not (work.samples or work.prompt_logprob_tokens):
                return None
            cache = self._caches[work.row] = _SequenceCache()  # so the whole prompt runs with its last chunk
        tokens = self.sampler.rows.state.tokens[work.row, cache.tokens : end].long()
        options = {}
        if self._trims_logits:
            options["logits_to_keep"] = work.tokens if work.prompt_logprob_tokens else 1
        output = self._network(input_ids=tokens[None], use_cache=True, **cache.arguments, **options)
        cache.arguments = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        cache.tokens = end if cache.arguments else 0
        logits: Tensor = output.logits[0, :, : self.logits.shape[1]]
        return logits
