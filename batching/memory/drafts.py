"""Whether a model gets a draft, and what that draft's weights take."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from batching.checkpoint.drafts.find import StoredDraft, find_head, open_named_draft
from batching.checkpoint.source import Source, open_source
from batching.errors import ModelError, is_transient
from batching.layers.specs import FLOAT32_BYTES, DecoderConfig, WeightMatrix
from batching.memory.costs import check_cache_type
from batching.memory.kernel_layouts import KernelLayout, embedding_bytes, matrix_bytes
from batching.memory.ledger import GIB, Ledger, size_cache
from batching.memory.matrix_formats import ROUND_TO_NEAREST_FORMATS, MatrixFormat, float_format
from batching.memory.weight_inventory import stored_formats
from batching.settings import NO_DRAFT
from batching.types.memory import DeviceSpace, MemoryCosts
from batching.types.model import ModelInfo

# A draft's errors cost only speed, so its 16-bit matrices are rounded as they load.
MATRIX_BITS = 8
# From this width on, its output head has 4 bits. Small models then often change their likeliest token.
_WIDE_HIDDEN = 4096
_ROUNDED_GROUP = 32

_LEAST_CONTEXT = 4096  # a model's own context may shrink this far for the sake of a draft
_WEIGHTS_MARGIN = 64  # the weights may turn out larger than their estimate by this part


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """A DraftPlan is a draft that is to be loaded with its target."""

    stored: StoredDraft
    formats: dict[str, Counter[MatrixFormat]]  # of its matrices, as stored
    is_named: bool  # by --draft-model, so that it may not be left out
    is_precise: bool  # --dtype float32 rounds nothing

    @property
    def description(self) -> str:
        return f"the {self.stored.spec.kind} in {self.stored.path}"

    @property
    def output_head_bits(self) -> int:
        return 4 if self.stored.spec.decoder.hidden >= _WIDE_HIDDEN else 8

    def identity(self, layout: KernelLayout) -> tuple[object, ...]:
        """All of it that shapes a page's content, since the target's pages hold its keys and values too."""
        path = self.stored.path
        return self.stored.spec.kind, str(path), open_source(path).stamp, self.is_rounded(layout)

    def is_rounded(self, layout: KernelLayout) -> bool:
        """Fewer bits only help where a kernel multiplies by them as they are."""
        return not self.is_precise and layout.backend not in ("dequantized", "torch")

    def weight_bytes(self, layout: KernelLayout) -> int:
        spec = self.stored.spec
        hidden = spec.decoder.hidden
        total = FLOAT32_BYTES * sum(block.vector_parameters(hidden) for block in spec.decoder.blocks)
        for matrix in spec.matrices:
            for stored_format, count in self.formats[matrix.name].items():
                format = self._loaded_format(matrix, stored_format, MATRIX_BITS, layout)
                total += count * matrix_bytes(format, matrix.inputs, matrix.outputs, layout, matrix.experts > 0)
        for table in spec.embedding_tables:
            [stored_format] = self.formats[table.name]
            format = self._loaded_format(table, stored_format, MATRIX_BITS, layout)
            total += embedding_bytes(format, table.inputs, table.outputs, layout)
        head = spec.output_head
        format = self._loaded_format(head, float_format(layout.item_bytes), self.output_head_bits, layout)
        token_ids_bytes = 8 * head.outputs
        return total + matrix_bytes(format, head.inputs, head.outputs, layout) + token_ids_bytes

    def _loaded_format(
        self, matrix: WeightMatrix, stored: MatrixFormat, bits: int, layout: KernelLayout
    ) -> MatrixFormat:
        can_round = not (stored.is_quantized or matrix.is_small or matrix.inputs % _ROUNDED_GROUP)
        return ROUND_TO_NEAREST_FORMATS[bits] if can_round and self.is_rounded(layout) else stored

    def left_out(self, model: ModelInfo, reason: str) -> "NoDraft":
        """Raises instead, for a draft that was asked for."""
        if self.is_named:
            raise ModelError(f"--draft-model {self.stored.path} cannot be used, as {reason}.")
        return NoDraft(f"The {self.stored.spec.kind} of {model.name} is left out, as {reason}.")


@dataclass(frozen=True, slots=True)
class NoDraft:
    """A NoDraft says why a head that is there goes unused."""

    sentence: str


# From a draft to the bytes of the target's weights with it, and to their other costs.
Estimate = Callable[[DraftPlan], tuple[int, MemoryCosts]]

SPLIT_OBSTACLE = "the model is split across devices"


def choose_draft(
    model: ModelInfo, source: Source, config: DecoderConfig, space: DeviceSpace, estimate: Estimate
) -> DraftPlan | NoDraft | None:
    """For a model that has `space` to itself. None if nothing could draft for it."""
    draft = _find_draft(model, source, config)
    if not isinstance(draft, DraftPlan):
        return draft
    settings = model.weights.settings
    if settings.tensor_parallel > 1:
        return draft.left_out(model, "--tensor-parallel rules it out")

    weight_bytes, costs = estimate(draft)
    tokens = settings.max_seq_len or min(_LEAST_CONTEXT, model.context_tokens, settings.cache_tokens or _LEAST_CONTEXT)
    room_bytes = space.free_bytes - weight_bytes - weight_bytes // _WEIGHTS_MARGIN
    try:
        size_cache(model, costs, space.defaults, Ledger(space.name, room_bytes), tokens)
    except ModelError:
        room = f"the {space.free_bytes / GIB:.2f} GiB of {space.name}"
        return draft.left_out(model, f"{room} do not hold it beside the model and a context of {tokens:,} tokens")
    return draft


def for_speculation(model: ModelInfo, speculation: str) -> ModelInfo:
    """The model as it is loaded under that --speculation. Only `auto` needs a draft's weights."""
    if speculation == "auto":
        return model
    settings = model.weights.settings
    if settings.draft_model not in (None, NO_DRAFT):
        raise ModelError(f"--speculation {speculation} rules out the --draft-model of {model.name}.")
    settings = settings.model_copy(update={"draft_model": NO_DRAFT})
    return replace(model, weights=replace(model.weights, settings=settings))


def _find_draft(model: ModelInfo, source: Source, config: DecoderConfig) -> DraftPlan | NoDraft | None:
    settings = model.weights.settings
    named = settings.draft_model
    if named == NO_DRAFT:
        return None
    try:
        stored = open_named_draft(Path(named), source, config) if named else find_head(source, config)
        if stored is None:
            return None
        check_cache_type(stored.spec.decoder, settings)
        matrices = stored.spec.matrices + stored.spec.embedding_tables
        formats = stored_formats(stored.source, matrices)
    except ModelError as error:
        if is_transient(error):
            raise
        if named:
            raise ModelError(f"--draft-model {named} cannot draft for {model.name}. {error}") from None
        return NoDraft(f"{model.name} runs without a draft head. {error}")
    return DraftPlan(stored, formats, is_named=bool(named), is_precise=settings.dtype == "float32")
