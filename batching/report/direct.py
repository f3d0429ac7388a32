"""A model on a device, without the server around it."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from batching.checkpoint.source import open_source
from batching.memory.ledger import Ledger, size_cache
from batching.registry.describe import describe_model
from batching.registry.support import check_support
from batching.runtime.device import Device
from batching.runtime.load_plan import make_load_plan
from batching.runtime.native_model import NativeModel
from batching.scheduling.scheduler import Scheduler
from batching.settings import ModelSettings, Sampling
from batching.types.request import Request
from batching.types.step import PAGE_TOKENS, Admission, ScheduledTokens, StepPlan, StepResult

T = TypeVar("T")


class _ThisThread:
    """This lets a load do its work on the calling thread, with no progress bar."""

    def on_device(self, job: Callable[[], T]) -> T:
        return job()

    def report(self, stage: str, done: int, total: int) -> None:
        pass


class DirectModel:
    """A DirectModel loads a model as the server does, or only its first `layers`, and runs steps on it."""

    def __init__(
        self, path: Path, device: Device, *, eager: bool = False, layers: int | None = None, **settings: Any
    ) -> None:
        self._device = device
        self.info = describe_model(path.name, path, 0, ModelSettings(**settings))
        source = open_source(path)
        config = check_support(source, self.info.weights.settings)
        assert config
        load_plan = make_load_plan(self.info, source, config, device, device.free_bytes({}))
        if layers is not None:
            load_plan = load_plan.for_layers(range(min(layers, len(config.layers))))
        self.dtype = load_plan.dtype
        self.has_experts = config.has_moe
        self.handle = NativeModel(load_plan, device, eager)
        self.handle.load(_ThisThread())
        self.start()

    def start(self) -> None:
        ledger = Ledger(self._device.name, self._device.free_bytes({}))
        self.runner = self.handle.start(size_cache(self.info, self.handle.costs, self._device.defaults, ledger))

    def close(self) -> None:
        self.runner.close()
        self.handle.close()
        self._device.release_memory()

    def logits_at(self, tokens: Sequence[int], ends: Sequence[int]) -> Tensor:
        """Prefills a prompt in chunks that stop at `ends`, and returns the logits of each chunk's last token."""
        request = Request(self.info, tuple(tokens), Sampling(), 0, 1, frozenset())
        pages = tuple(reversed(range(math.ceil(len(tokens) / PAGE_TOKENS))))
        tables = (pages,) * len(self.runner.capacity.table_pages)
        admissions: tuple[Admission, ...] = (Admission(0, request, request.prompt, 0, tables),)
        logits = []
        for start, end in zip([0, *ends], ends, strict=False):
            self._step(StepPlan(admissions, (ScheduledTokens(0, start, end - start, samples=False),)))
            logits.append(self.runner.logits[0].to("cpu", torch.float32, copy=True))
            admissions = ()
        return torch.stack(logits)

    def generate(self, prompts: Sequence[Sequence[int]], tokens: int) -> Iterator[tuple[StepPlan, StepResult]]:
        """Runs greedy requests together, and yields each step once it has ended."""
        scheduler = Scheduler(self.runner.capacity, b"")
        for prompt in prompts:
            scheduler.add_request(Request(self.info, tuple(prompt), Sampling(temperature=0), 0, tokens, frozenset()))
        while plan := scheduler.schedule():
            result = self._step(plan)
            scheduler.update_from_output(result)
            yield plan, result

    def _step(self, plan: StepPlan) -> StepResult:
        self.runner.forward(plan)
        self.runner.sample(plan)
        return self.runner.collect()
