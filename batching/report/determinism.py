"""Checks that under --deterministic a random load changes no bit of a tiny model's replies."""

import asyncio
from functools import partial

from batching.report.checks import CheckFailed, Checks, Setup
from batching.report.parts import MODELS
from batching.report.random_load import RandomLoad
from batching.runtime.backend import TorchBackend

# Quantized and dense, a hybrid with quantized experts, and 16-bit weights with sliding windows and experts.
_MODELS = "tiny-gptq", "gguf/qwen3_5_moe_wide.gguf", "gguf/gemma4_moe.gguf"


def checks(setup: Setup) -> Checks:
    return {name: partial(_run_load, setup, name) for name in _MODELS}


def _run_load(setup: Setup, name: str) -> str:
    load = RandomLoad(MODELS / name, {"deterministic": True, "allow_untrained_context": True})
    outcome = asyncio.run(load.run(TorchBackend(setup.device)))
    if outcome.changes:
        raise CheckFailed(str(outcome))
    return str(outcome)
