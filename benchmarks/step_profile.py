"""Where the time of a decode step goes, by kernel."""

import random
import statistics
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from batching.report.checks import CheckFailed, CheckSkipped, Setup
from batching.report.direct import DirectModel
from batching.runtime.device import open_device

WARM_STEPS = MEASURED_STEPS = 10
SHOWN_KERNELS, NAME_WIDTH = 20, 100


class StepProfiler:
    """A StepProfiler loads a model once, and profiles its steps as they are replayed from graphs."""

    def __init__(self, setup: Setup, find_model: Callable[[], Path], context: int, most_sequences: int) -> None:
        self._setup, self._find_model = setup, find_model
        self._context, self._most_sequences = context, most_sequences

    @cached_property
    def _model(self) -> DirectModel:
        device = open_device(self._setup.facts.device)  # with the launch shapes that the server chose
        device.enter_thread()
        length, rows = self._context + 256, self._most_sequences
        return DirectModel(
            self._find_model(), device, max_seq_len=length, cache_tokens=length * rows, max_batch_size=rows
        )

    def profile(self, sequences: int) -> str:
        model, on_gpu = self._model, not self._setup.is_rehearsal
        prompts = [random.choices(range(model.info.vocab_size), k=self._context) for _ in range(sequences)]
        steps = (
            result
            for plan, result in model.generate(prompts, 128)
            if [work.tokens for work in plan.work] == [1] * sequences
        )
        timed = list(islice(steps, WARM_STEPS, WARM_STEPS + MEASURED_STEPS))
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            profiled = list(islice(steps, MEASURED_STEPS))
        if len(profiled) < MEASURED_STEPS:
            raise CheckFailed(f"the {sequences} sequences did not decode together")

        step_ms = 1000 * statistics.median(result.elapsed_s for result in timed)
        calls, micros = Counter(), Counter()
        for event in profiler.events():
            # A CPU's profile sees torch's operations, and not the C kernels.
            if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.cpu_parent:
                calls[event.name] += 1 / MEASURED_STEPS
                micros[event.name] += event.time_range.elapsed_us() / MEASURED_STEPS
        if not calls:
            raise CheckSkipped(f"it takes {step_ms:.2f} ms, but the profiler saw no kernel. Is CUPTI allowed here?")
        lines = [
            f"{step_ms:.2f} ms after {self._context} tokens; "
            f"{calls.total():.0f} launches take {micros.total() / 1000:.2f} ms under the profiler",
            f"{'share':>6} {'µs':>8} {'calls':>6} {'µs each':>8}  kernel",
        ]
        for name, time_us in micros.most_common(SHOWN_KERNELS):
            share, each_us = time_us / micros.total(), time_us / calls[name]
            lines.append(f"{share:6.1%} {time_us:8.0f} {calls[name]:6.0f} {each_us:8.1f}  {name[:NAME_WIDTH]}")
        return "\n".join(lines)
