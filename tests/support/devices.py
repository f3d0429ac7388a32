"""CPUs that act as a GPU does, as far as a CPU can."""

import dataclasses
import math
from collections import defaultdict, deque
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batching.ops.kernels import REFERENCE_KERNELS, Kernels
from batching.ops.triton.launch import intercept_launches
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.types.memory import DeviceDefaults
from batching.types.step import PAGE_TOKENS


class PaddingGPU(Device):
    """Pads its steps as a GPU does; its graphs just run their body again."""

    is_gpu = True
    defaults = DeviceDefaults(step_tokens=128, rows=40, cache_bytes=64 << 20)

    def __init__(self):
        super().__init__()
        self.capability, self.processors = (8, 6), 8

    def capture(self, body):
        return body


class LateCopies:
    """Mixed into a GPU: background jobs run only once they are waited for, and fresh memory reads as NaN."""

    background_jobs = pool_bytes = 0

    def in_background(self, job):
        self.background_jobs += 1
        return job

    def empty_words(self, *shape):
        words = super().empty_words(*shape).fill_(-1)
        self.pool_bytes = words.nbytes
        return words


class SmallGPU(PaddingGPU):
    """Its cache takes all that is free, as a GPU's does. `taken_bytes` stands for another program."""

    defaults = DeviceDefaults(step_tokens=16, rows=4, cache_bytes=None)

    def __init__(self, mib):
        super().__init__()
        self.total_bytes, self.taken_bytes, self.pinned_bytes = int(mib * 2**20), 0, 0

    def free_bytes(self, grants):
        return self.total_bytes - self.taken_bytes - sum(grants.values()) + grants.get("asleep", 0)

    def pin(self, tensor):
        self.pinned_bytes += tensor.nbytes
        return super().pin(tensor)


class _Recorder(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a capture may not read a tensor on the host")
        if op._schema.is_mutable:
            self.steps.append(partial(op, *args, **kwargs))
            return args[0]
        if op.is_view:
            return op(*args, **kwargs)
        result = op(*args, **kwargs)

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                old.copy_(new)

        self.steps.append(again)
        return result


class InterpretedGPU(PaddingGPU):
    """Its graphs are true recordings: a capture changes nothing, and a replay runs none of the model's Python."""

    defaults = DeviceDefaults(step_tokens=16, rows=4, cache_bytes=1 << 20)

    _captured = None

    def capture(self, body):
        steps = self._captured = []
        try:
            with _Recorder(steps), intercept_launches(lambda launch: steps.append(launch.run)):
                body()
        finally:
            self._captured = None
        return lambda: [step() for step in steps]

    def call_on_host(self, call):
        if self._captured is None:
            super().call_on_host(call)
        else:
            self._captured.append(partial(super().call_on_host, call))


class LateRunner:
    """Runs a step only when it is collected, so that the next one is always planned before."""

    def __init__(self, runner):
        self.inner = runner
        self.capacity = runner.capacity
        self.asynchronous = True
        self.close = runner.close
        self.slot_bytes = runner.slot_bytes
        self.plans, self.sampled = [], []
        self._pending, self._early = deque(), deque()
        for tensor in (*(pools[-1] for pools in runner.caches.pools.values()), *runner.caches.state_pools):
            tensor.fill_(math.nan)

    def save(self, kind, slots):
        self._catch_up()
        return self.inner.save(kind, slots)

    def restore(self, kind, slots, contents):
        self._catch_up()
        self.inner.restore(kind, slots, contents)

    def read_adapter(self, adapter):
        place = self.inner.read_adapter(adapter)
        return lambda slots: (self._catch_up(), place(slots))

    @property
    def has_graphs_to_capture(self):
        return self.inner.has_graphs_to_capture

    def capture_next(self):
        self.inner.capture_next()

    def forward(self, plan):
        self.plans.append(plan)

    def sample(self, plan):
        self._pending.append(plan)

    def collect(self):
        return self._early.popleft() if self._early else self._run(self._pending.popleft())

    def _catch_up(self):
        """A GPU keeps the order of its jobs."""
        while self._pending:
            self._early.append(self._run(self._pending.popleft()))

    def _run(self, plan):
        self._poison_new_pages(plan)
        self.inner.forward(plan)
        self.inner.sample(plan)
        result = self.inner.collect()
        self.sampled += [token for tokens in result.tokens for token in tokens]
        return result

    def _poison_new_pages(self, plan):
        new_pages = defaultdict(list)  # by page table
        for work in plan.work:
            for table, _, page in work.new_pages:
                new_pages[table].append(page)
        for admission in plan.admissions:
            for table, pages in enumerate(admission.page_tables):
                new_pages[table] += pages[admission.computed_tokens // PAGE_TOKENS :]
        caches = self.inner.caches
        for heads, pools in caches.pools.items():
            pools[-1][:, :, new_pages[caches.table_of[heads]]] = math.nan


class HarshBackend(TorchBackend):
    """The references, with a GPU's padded steps, late completions, and NaN in every newly allocated page."""

    def __init__(self, gpu=None, eager=False):
        super().__init__(gpu or PaddingGPU(), eager=eager)

    def candidate_kernels(self):
        return Kernels(*(partial(getattr(REFERENCE_KERNELS, field.name)) for field in dataclasses.fields(Kernels)))

    def open(self, model, room_bytes):
        handle = super().open(model, room_bytes)
        handle.candidate_kernels = self.candidate_kernels
        if handle.load_plan.config.has_moe:
            # In plain torch too, which these graphs can hold, as they only run their body again.
            handle.load_plan = dataclasses.replace(handle.load_plan, matmul_backends=("torch",))
            load_decoder = handle.load_decoder
            handle.load_decoder = lambda *arguments: load_decoder(*arguments)._replace(capturable=True)
        handle.start = lambda capacity, start=handle.start: LateRunner(start(capacity))
        return handle
