"""Checks on the tiny models of a clone's tests: their recorded logits, their CUDA graphs, and their sleep."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from batching.report.checks import CheckFailed, Checks, Setup, require_below
from batching.report.direct import DirectModel
from batching.report.dtypes import require_dtype
from batching.report.parts import MODELS

_SUFFIX = ".reference.safetensors"
_SPARSE_ENDS = 5, 23, 24, 40  # most GGUF references hold only the logits of the tokens before these
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.1}
# This random model magnifies rounding: the references alone are 5% off in fp16.
_SENSITIVE = {"gguf/gemma3": 8}
_WITHOUT_KERNELS = "gguf/qwen2"  # its heads have 8 dimensions, and no kernel takes fewer than 16
# Three prefill chunks and then decode steps, so that each size of step is replayed.
_REPEATING_ENDS = 8, 16, 24, *range(25, 41)
# Attention with humming's matmuls, GGUF's, and a hybrid with experts.
_REPRESENTATIVE_MODELS = "tiny-gptq", "gguf/tiny-Q4_K_M", "gguf/qwen3_5_moe_wide"


def logits(setup: Setup) -> Checks:
    names = [path.relative_to(MODELS).as_posix().removesuffix(_SUFFIX) for path in _reference_files()]
    listed: Checks = {}
    for name in names:
        if name != _WITHOUT_KERNELS:
            listed[name] = partial(_match_recorded, setup, name, "float16")
    if not setup.is_rehearsal:
        for name in _REPRESENTATIVE_MODELS:
            listed[f"{name} in bf16"] = partial(_match_recorded, setup, name, "bfloat16")
    return listed


def graphs(setup: Setup) -> Checks:
    return {name: partial(_compare_graphs_with_eager, setup, name) for name in _REPRESENTATIVE_MODELS}


def sleep(setup: Setup) -> Checks:
    # In another order than `graphs`, so that each of the two finds kernels that the other has compiled.
    return {name: partial(_sleep_and_wake, setup, name) for name in reversed(_REPRESENTATIVE_MODELS)}


def _reference_files() -> list[Path]:
    return [path for folder in ("", "gguf", "formats") for path in sorted((MODELS / folder).glob(f"*{_SUFFIX}"))]


def _load(setup: Setup, name: str, dtype: str = "float16", **options: Any) -> DirectModel:
    path = MODELS / name
    if not path.is_dir():
        [path] = [*MODELS.glob(f"{name}.gguf"), *MODELS.glob(f"{name}-00001-of-*.gguf")]
    options |= {"max_seq_len": 64, "cache_tokens": 512, "max_input_len": 64, "max_batch_size": 4, "max_image_tokens": 0}
    # Unless float32 is asked for by name, a CPU rounds activations to 8 bits.
    options["dtype"] = dtype if setup.device.is_gpu else "float32"
    if setup.device.is_gpu and name.startswith("formats/"):  # humming would compile dozens of kernels for each
        options["kernels"] = "triton"
    return DirectModel(path, setup.device, **options)


def _recorded(name: str) -> tuple[list[int], Tensor]:
    reference = load_file(MODELS / f"{name}{_SUFFIX}")
    return reference["input_ids"].flatten().tolist(), reference["logits"].float()


def _relative_error(found: Tensor, expected: Tensor, model: DirectModel) -> float:
    """Of the worst token. But rounding can send a token to another expert, so with experts a quarter may stray."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.isfinite().all():
        raise CheckFailed("some logits are not finite")
    return float(errors.quantile(0.75 if model.has_experts else 1, interpolation="lower"))


def _match_recorded(setup: Setup, name: str, dtype: str) -> str:
    require_dtype(setup, getattr(torch, dtype))
    tokens, expected = _recorded(name)
    ends = list(_SPARSE_ENDS)
    if len(expected) == len(tokens):
        # Decode steps early and late, and prefill chunks between them.
        ends = sorted({1, 2, 3, *range(8, len(tokens), 8), *range(len(tokens) - 2, len(tokens) + 1)})
        expected = expected[[end - 1 for end in ends]]
    with closing(_load(setup, name, dtype)) as model:
        error = _relative_error(model.logits_at(tokens, ends), expected, model)
    return require_below(error, _TOLERANCES[model.dtype] * _SENSITIVE.get(name, 1), "its logits are off")


def _compare_graphs_with_eager(setup: Setup, name: str) -> str:
    tokens, _ = _recorded(name)
    launches = setup.device.launches
    with closing(_load(setup, name, eager=True)) as model:
        expected = model.logits_at(tokens, _REPEATING_ENDS)
    with closing(_load(setup, name)) as model:
        before = launches["graph"]
        found = model.logits_at(tokens, _REPEATING_ENDS)
        _require_greedy_tokens(model, prompts=[tokens[:length] for length in (3, 9, 20)])
    replays = launches["graph"] - before
    if not replays:
        raise CheckFailed("no graph was replayed")
    agreement = require_below(
        _relative_error(found, expected, model), _TOLERANCES[model.dtype], "graphs and eager steps differ"
    )
    return f"{replays} replays, {agreement} against eager steps"


def _require_greedy_tokens(model: DirectModel, prompts: list[list[int]]) -> None:
    for _, result in model.generate(prompts, tokens=12):
        for row, sampled in zip(model.runner.logits, result.tokens, strict=False):
            if sampled and row[sampled[0]] != row.max():
                raise CheckFailed(
                    f"a greedy request got token {sampled[0]}, where {int(row.argmax())} is the likeliest"
                )


def _sleep_and_wake(setup: Setup, name: str) -> str:
    tokens, _ = _recorded(name)
    errors = []
    with closing(_load(setup, name, embeddings="host")) as model:
        expected = model.logits_at(tokens, _REPEATING_ENDS)
        for _ in range(2):  # the second sleep copies nothing
            model.runner.close()
            awake_bytes = _allocated_bytes()
            model.handle.sleep()
            freed_bytes = awake_bytes - _allocated_bytes()
            if setup.device.torch.type == "cuda" and freed_bytes < model.handle.weight_bytes:
                raise CheckFailed(f"a sleep freed {freed_bytes:,} of the weights' {model.handle.weight_bytes:,} bytes")
            # Overwrite the freed memory, or an address from before the sleep would still lead to the right weights.
            filler = [torch.full((1024,), torch.nan, device=setup.device.torch) for _ in range(freed_bytes // 1024)]
            model.handle.wake()
            model.start()
            errors.append(_relative_error(model.logits_at(tokens, _REPEATING_ENDS), expected, model))
            del filler
    agreement = require_below(max(errors), _TOLERANCES[model.dtype], "a wake moved its logits")
    moved = f"{freed_bytes:,} bytes freed" if setup.device.is_gpu else "a CPU's weights stay in place"
    return f"{moved}, {agreement} after waking"


def _allocated_bytes() -> int:
    return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
