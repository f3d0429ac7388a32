"""What a model costs on a device, and what it is given there."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Capacity:
    context_tokens: int
    step_tokens: int
    rows: int
    pages: int
    window: int = 0  # in tokens, if some layers free the pages behind theirs
    window_pages: int = 0
    states: int = 0  # of recurrent layers, snapshots included
    reuses_prefixes: bool = True
    cache_8bit: bool = False
    speculates: bool = False
    adapter_slots: int = 0

    @property
    def logit_rows(self) -> int:
        """Each token of a draft takes one."""
        return max(self.rows, min(self.step_tokens, 16) * self.speculates)

    @property
    def table_pages(self) -> tuple[int, ...]:
        return (self.pages, self.window_pages) if self.window else (self.pages,)


@dataclass(frozen=True, slots=True)
class MemoryCosts:
    """Bytes that a model needs for each..."""

    cached_token: int
    step_token: int
    row: int
    window_token: int = 0
    state: int = 0
    window: int = 0  # in tokens; 0 where no layer frees its pages
    reuses_prefixes: bool = True
    adapter_slot: int = 0
    adapter_slots: int = 0  # how many of those it gets
    image: int = 0  # while the vision tower runs


@dataclass(frozen=True, slots=True)
class DeviceDefaults:
    """What suits a kind of device."""

    step_tokens: int
    rows: int
    cache_bytes: int | None  # None takes all that is free


@dataclass(frozen=True, slots=True)
class DeviceSpace:
    """A device, and the memory that a model could have there."""

    name: str
    is_gpu: bool
    defaults: DeviceDefaults
    free_bytes: int


class DeviceShare(NamedTuple):
    """What one device holds of a model."""

    device: int  # 0 is the first, and 1 the first of `Backend.others`
    layers: range  # empty unless it is split
    weight_bytes: int
    costs: MemoryCosts
