"""The states of a model's residency, and the transitions between them."""

from enum import Enum, auto


class ModelState(Enum):
    """A ModelState says where a model's weights are, and whether it admits requests."""

    UNLOADED = auto()  # in its files
    LOADING = auto()  # on its way to the device, from its files or from host memory
    LOADED = auto()  # on the device, and admits requests
    DRAINING = auto()  # on the device, but admits none: it is to be evicted, or its KV cache is to be resized
    ASLEEP = auto()  # in host memory

    @property
    def is_resident(self) -> bool:
        return self in (ModelState.LOADED, ModelState.DRAINING)


TRANSITIONS = {
    ModelState.UNLOADED: {ModelState.LOADING},
    ModelState.LOADING: {ModelState.LOADED, ModelState.ASLEEP, ModelState.UNLOADED},  # the last two if it fails
    ModelState.LOADED: {ModelState.DRAINING},
    ModelState.DRAINING: {ModelState.LOADED, ModelState.ASLEEP, ModelState.UNLOADED},
    ModelState.ASLEEP: {ModelState.LOADING, ModelState.UNLOADED},
}
