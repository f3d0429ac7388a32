"""Who holds a device's memory, and how much of it a model's cache gets."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batching.errors import ModelError
from batching.settings import Loading
from batching.types.memory import Capacity, DeviceDefaults, DeviceShare, DeviceSpace, MemoryCosts
from batching.types.model import ModelInfo
from batching.types.step import PAGE_TOKENS

GIB = 1 << 30
CPU_DEFAULTS = DeviceDefaults(step_tokens=512, rows=64, cache_bytes=2 * GIB)
GPU_DEFAULTS = DeviceDefaults(step_tokens=2048, rows=256, cache_bytes=None)
_CUDA_BYTES = GIB // 2  # about what CUDA itself takes on a GPU
_TOKENS_PER_ROW = 256  # by default, no more rows than the cache could fill with short conversations
_USUAL_TOKENS, _FEW_CONVERSATIONS = 4096, 4
_MOST_PAGES = 1 << 20  # a tiny model would otherwise fill a GPU with more pages than the host can list


def headroom(gpu_bytes: int) -> int:
    """For a desktop, and for the graphs themselves."""
    return max(GIB * 3 // 4, gpu_bytes // 25)


def gpu_budget(gpu_bytes: int, reserved_bytes: int) -> int:
    """What is left of a GPU that nobody else uses, when torch has reserved that much."""
    return gpu_bytes - _CUDA_BYTES - reserved_bytes - headroom(gpu_bytes)


class Ledger:
    """One model's grants out of the memory that was free when it came."""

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


def fit_alone(
    model: ModelInfo, weight_bytes: int, costs: MemoryCosts, defaults: DeviceDefaults, ledger: Ledger
) -> Capacity:
    ledger.grant("weights", weight_bytes, "Use a smaller model or fewer bits (--load-in-4bit, for a 16-bit one).")
    return size_cache(model, costs, defaults, ledger)


def in_step(sites: Sequence[DeviceSpace]) -> list[DeviceSpace]:
    """The devices of a split all run the same steps, so those are as small as the most modest likes them."""
    tokens, rows = (min(getattr(site.defaults, name) for site in sites) for name in ("step_tokens", "rows"))
    return [replace(site, defaults=replace(site.defaults, step_tokens=tokens, rows=rows)) for site in sites]


def size_shares(
    model: ModelInfo,
    shares: Sequence[DeviceShare],
    sites: Sequence[DeviceSpace],
    promised: int | None = None,
    alone: bool = False,
) -> Capacity:
    """What each share has room for on its site. With `alone`, the weights have to fit there too."""
    found = []
    for share, site in zip(shares, in_step(sites), strict=True):
        sizing = share.costs, site.defaults, Ledger(site.name, site.free_bytes)
        found.append(fit_alone(model, share.weight_bytes, *sizing) if alone else size_cache(model, *sizing, promised))
    # A device without layers of some kind sets no limit to their pool.
    least: dict[str, Any] = {
        name: min(filter(None, (getattr(each, name) for each in found)), default=0)
        for name in ("context_tokens", "rows", "pages", "window_pages", "states", "adapter_slots")
    }
    return replace(found[0], **least)


def footprint(capacity: Capacity, costs: MemoryCosts) -> dict[str, int]:
    """By purpose."""
    sizes = {
        "workspace": capacity.step_tokens * costs.step_token + costs.image,
        "adapters": capacity.adapter_slots * costs.adapter_slot,
        "states": capacity.states * costs.state,
        "windows": (capacity.window_pages + 1) * PAGE_TOKENS * costs.window_token,
        "batch": capacity.rows * costs.row,
        "cache": (capacity.pages + 1) * PAGE_TOKENS * costs.cached_token,
    }
    return {purpose: size for purpose, size in sizes.items() if size}


def least_bytes(model: ModelInfo, costs: MemoryCosts, defaults: DeviceDefaults, capacity: Capacity) -> int:
    """For a cache that still holds that context, and a few requests."""

    def suffices(size_bytes: int) -> bool:
        try:
            smaller = size_cache(model, costs, defaults, Ledger("", size_bytes), capacity.context_tokens)
        except ModelError:
            return False
        return smaller.rows >= min(capacity.rows, _FEW_CONVERSATIONS)

    return bisect_left(range(1 << 42), True, key=suffices)


def size_cache(
    model: ModelInfo, costs: MemoryCosts, defaults: DeviceDefaults, ledger: Ledger, promised: int | None = None
) -> Capacity:
    """The pools always hold one full context, so the oldest sequence can always finish.

    A context that was asked for, or `promised` earlier, must fit. The model's own shrinks until it does.
    """
    settings, context = model.weights.settings, promised or model.context_tokens
    is_firm = bool(promised or settings.max_seq_len)
    page_bytes, context_pages = PAGE_TOKENS * costs.cached_token, -(-context // PAGE_TOKENS)
    step_tokens = settings.max_input_len or defaults.step_tokens
    advice = "Lower --max-input-len or --max-image-tokens." if costs.image else "Lower --max-input-len."
    ledger.grant("workspace", step_tokens * costs.step_token + costs.image, advice)
    if costs.adapter_slots:
        ledger.grant("adapters", costs.adapter_slots * costs.adapter_slot, "Lower --lora-ranks.")
    free_before = ledger.free_bytes
    window_pages, states = _size_slots(settings, context, is_firm, costs, defaults, ledger)
    slot_bytes = free_before - ledger.free_bytes

    rows = min(defaults.rows, ledger.free_bytes // (costs.row + _TOKENS_PER_ROW * costs.cached_token))
    if is_firm:
        rows = min(rows, (ledger.free_bytes - (context_pages + 1) * page_bytes) // costs.row)
    if states:
        rows = min(rows, states * 3 // 4)  # or running sequences would leave no room for snapshots
    rows = min(step_tokens, settings.max_batch_size or max(1, rows))
    ledger.grant("batch", rows * costs.row, "Lower --max-batch-size.")

    pages = max(1, ledger.free_bytes // page_bytes - 1)  # one more page takes the writes of padding
    if settings.cache_tokens:
        pages = -(-settings.cache_tokens // PAGE_TOKENS)
    elif defaults.cache_bytes:
        pages = min(pages, max(context_pages, (defaults.cache_bytes - slot_bytes) // page_bytes))
    pages = min(pages, _MOST_PAGES)
    ledger.grant("cache", (pages + 1) * page_bytes, "Lower --cache-tokens, or use a smaller model.")

    if is_firm and pages < context_pages:
        room = f"the cache holds only {pages * PAGE_TOKENS} tokens ({pages * page_bytes / GIB:.2f} GiB)"
        raise ModelError(f"--max-seq-len is {context}, but {room}. Lower it, or make room for a larger cache.")
    if pages < context_pages:
        # Some of a GPU's pool is not promised, so that a small model can move in beside this one.
        unpromised = 0 if settings.cache_tokens or defaults.cache_bytes else min(pages // 8, GIB // page_bytes)
        context = (pages - unpromised) * PAGE_TOKENS
    sizes = context, step_tokens, rows, pages, costs.window, window_pages, states
    return Capacity(*sizes, costs.reuses_prefixes, settings.cache_8bit, adapter_slots=costs.adapter_slots)


def _size_slots(
    settings: Loading, context: int, is_firm: bool, costs: MemoryCosts, defaults: DeviceDefaults, ledger: Ledger
) -> tuple[int, int]:
    """Windowed pages and states. A slot is one window's pages and one state; a conversation runs in one and keeps one.

    They get the share that a usual conversation needs. A context that was asked for goes first, and the model's own
    leaves them a quarter of the memory, or up to half if that makes three slots.
    """
    free = ledger.free_bytes
    slot_pages = costs.window and -(-costs.window // PAGE_TOKENS) + 2
    if not (slot_bytes := costs.state + slot_pages * PAGE_TOKENS * costs.window_token):
        return 0, 0
    if settings.cache_tokens:
        conversations = settings.cache_tokens // _USUAL_TOKENS
    else:
        conversations = (defaults.cache_bytes or free) // (_USUAL_TOKENS * costs.cached_token + 2 * slot_bytes)
    room = free - ((settings.cache_tokens or context) + 2 * PAGE_TOKENS) * costs.cached_token
    if not (settings.cache_tokens or is_firm):
        room = max(room, free // 4, min(free // 2, 3 * (slot_bytes + costs.row)))
    slots = max(2, min(2 * max(_FEW_CONVERSATIONS, conversations), room // (slot_bytes + costs.row)))

    states = min(slots, 4 * defaults.rows) if costs.state else 0
    if states:
        states = max(states, (settings.max_batch_size or 0) * 4 // 3 + 1)
        ledger.grant("states", states * costs.state, "Lower --max-batch-size, or use a smaller model.")
    if window_pages := min(slots * slot_pages, _MOST_PAGES):
        ledger.grant("windows", (window_pages + 1) * PAGE_TOKENS * costs.window_token, "Use a smaller model.")
    return window_pages, states
