"""Workers import these, to make their devices."""

import os

import numpy as np
import torch.distributed as dist

from batching.runtime.device import Device
from tests.support.devices import InterpretedGPU, SmallGPU

TESTS_PROCESS = "BATCHING_TESTS_PROCESS"


def is_second():
    return dist.is_initialized() and dist.get_rank() == 1


class OwnSeed(Device):
    """The second rank samples with another seed, as if its GPU rounded in another way."""

    def stage(self, array):
        is_seed = array.base is not None and array.base.dtype == np.uint64
        return super().stage(array + 1 if is_seed and is_second() else array)


class OutOfMemory(Device):
    """The second rank runs out of memory at a prompt of 33 tokens, and leaves the first waiting for it."""

    def stage(self, array):
        if array.shape == (33,) and is_second():
            raise RuntimeError("CUDA out of memory")
        return super().stage(array)


class PlainGPU(SmallGPU):
    """Its workers are CPUs, as the main process needs only its size."""

    def __new__(cls, *mib):
        return super().__new__(cls) if mib else Device()


class QuickGPU(InterpretedGPU):
    """A worker's warm-up is short, as Triton's interpreter is slow."""

    def enter_thread(self):
        super().enter_thread()
        if os.environ[TESTS_PROCESS] != str(os.getpid()):
            from batching.ops.matmul import choice
            from batching.ops.triton import grouped_matmul
            from batching.runtime import kernel_warmup
            from batching.types.memory import Capacity
            from tests.support.interpreter import quicken

            quicken()
            choice.PROBED_TOKENS, grouped_matmul.TILES = (2,), {grouped_matmul.Tile(16, 128, 1): ()}
            kernel_warmup.WARMUP_CAPACITY, kernel_warmup.WARMUP_REQUESTS = (
                Capacity(16, 8, 3, 4),
                [(2, kernel_warmup.WARMUP_REQUESTS[1][1])],
            )
