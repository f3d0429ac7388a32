"""Who holds a device's memory, and how much of it a model's cache gets."""

import logging
from dataclasses import dataclass

from batching.errors import ModelError
from batching.records import PAGE_TOKENS, Capacity, ModelInfo

log = logging.getLogger(__name__)

GIB = 1 << 30
_TOKENS_PER_ROW = 256  # by default, no more rows than the cache could fill with short conversations


class Ledger:
    """One model's grants out of the memory that was free when its load began."""

    def __init__(self, device_name: str, free_bytes: int) -> None:
        self._device_name = device_name
        self._total_bytes = free_bytes
        self.grants: dict[str, int] = {}

    @property
    def free_bytes(self) -> int:
        return self._total_bytes - sum(self.grants.values())

    def grant(self, purpose: str, size_bytes: int, fix: str) -> None:
        if size_bytes > self.free_bytes:
            raise ModelError(
                f"Not enough memory on {self._device_name} for the {purpose}: {size_bytes / GIB:.2f} GiB needed, "
                f"{max(0, self.free_bytes) / GIB:.2f} GiB free. {fix}"
            )
        self.grants[purpose] = self.grants.get(purpose, 0) + size_bytes


@dataclass(frozen=True, slots=True)
class Defaults:
    """What suits a kind of device."""

    step_tokens: int
    rows: int
    cache_bytes: int | None  # None takes all that is free


@dataclass(frozen=True, slots=True)
class Costs:
    """Bytes that a model needs for each..."""

    cached_token: int
    step_token: int
    row: int


def size_cache(model: ModelInfo, costs: Costs, defaults: Defaults, ledger: Ledger) -> Capacity:
    """The pool always holds one full context, so the oldest sequence can always finish."""
    settings, context = model.weights.settings, model.context_tokens
    step_tokens = settings.max_input_len or defaults.step_tokens
    ledger.grant("workspace", step_tokens * costs.step_token, "Lower --max-input-len.")
    rows_that_fit = ledger.free_bytes // (costs.row + _TOKENS_PER_ROW * costs.cached_token)
    rows = min(step_tokens, settings.max_batch_size or max(1, min(defaults.rows, rows_that_fit)))
    ledger.grant("batch", rows * costs.row, "Lower --max-batch-size.")

    page_bytes, context_pages = PAGE_TOKENS * costs.cached_token, -(-context // PAGE_TOKENS)
    pages = max(1, ledger.free_bytes // page_bytes - 1)  # one more page takes the writes of padding
    if settings.cache_tokens:
        pages = -(-settings.cache_tokens // PAGE_TOKENS)
    elif defaults.cache_bytes:
        pages = min(pages, max(context_pages, defaults.cache_bytes // page_bytes))
    ledger.grant("cache", (pages + 1) * page_bytes, "Lower --cache-tokens, or use a smaller model.")

    if pages < context_pages:
        room = f"the cache holds only {pages * PAGE_TOKENS} tokens ({pages * page_bytes / GIB:.2f} GiB)"
        if settings.max_seq_len:
            raise ModelError(f"--max-seq-len is {context}, but {room}. Lower it, or make room for a larger cache.")
        log.warning("The context of %s shrinks from %d tokens: %s.", model.name, context, room)
    return Capacity(min(context, pages * PAGE_TOKENS), step_tokens, rows, pages)
