"""Gives a network our attention at its load, and keeps that only if the logits stay the network's own."""

import logging
from typing import Any

import torch
from torch import Tensor

from batching.layers.specs import DecoderConfig
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.cpu.library import unavailable_reason
from batching.ops.kernel_verifier import KernelVerifier
from batching.ops.kernels import REFERENCE_KERNELS, Kernels, triton_kernels
from batching.runtime.device import Device
from batching.runtime.hf.paged_attention import IMPLEMENTATION, NotPageable, check_pageable, trace_attention
from batching.runtime.hf.paged_runner import PagedNetwork, PagedRunner
from batching.runtime.kernel_faults import KernelFault, KernelFaults
from batching.scheduling.scheduler import Scheduler
from batching.settings import Sampling
from batching.types.memory import Capacity
from batching.types.model import ModelInfo
from batching.types.request import Request

log = logging.getLogger(__name__)

_CAPACITY = Capacity(context_tokens=32, step_tokens=32, rows=2, pages=4)
_PROMPT_TOKENS = 5, 19
_REPLY_TOKENS = 3
_TOLERANCE = 0.1  # above what 16-bit or 8-bit activations change, and below what a lost context does
_FLOAT32_TOLERANCE = 0.001


def make_paged(network: Any, model: ModelInfo, device: Device) -> PagedNetwork:
    """On the device thread. If it raises NotPageable, the network is as it was."""
    check_pageable(network)
    own_attention = network.config.get_text_config()._attn_implementation
    try:
        _set_attention(network, IMPLEMENTATION)
        paged, decodes = _run_paged(network, model, device)
    except (NotPageable, KernelFault, torch.OutOfMemoryError):
        raise
    except Exception as error:  # whatever the network's own code raises
        raise NotPageable(f"it fails with another attention ({type(error).__name__}: {error})") from None
    finally:
        _set_attention(network, own_attention)

    errors = sorted(_relative_error(found, _own_logits(network, tokens)) for tokens, found in decodes)
    is_precise = model.weights.settings.dtype == "float32"
    # Not the largest, since rounding can send one token to other experts.
    if not errors[len(errors) // 2] < (_FLOAT32_TOLERANCE if is_precise else _TOLERANCE):
        raise NotPageable("its logits change when sequences share a pass")
    _set_attention(network, IMPLEMENTATION)
    return paged


def _set_attention(network: Any, name: str) -> None:
    network.config.get_text_config()._attn_implementation = name


def _run_paged(network: Any, model: ModelInfo, device: Device) -> tuple[PagedNetwork, list[tuple[Tensor, Tensor]]]:
    """Also verifies a GPU's kernels, on the calls that the network makes."""
    config = DecoderConfig(
        vocab_size=model.vocab_size,
        hidden=network.get_input_embeddings().embedding_dim,
        layers=tuple((block,) for block in trace_attention(network)),
        eps=0.0,
        tied_head=False,
        native_context=model.context_tokens,
        stored_dtype=None,
    )
    paged = PagedNetwork(network, config, _candidate_kernels(device))
    if not device.is_gpu:
        return paged, _decode(paged, model, device)
    faults = KernelFaults(device)
    verifier = KernelVerifier(faults.replace_faulted(paged.kernels), faults.guard)
    decodes = _decode(paged._replace(kernels=verifier.kernels), model, device)
    faults.clear_suspects()
    for name, reason in verifier.failures.items():
        log.warning("SLOW PATH: the %s kernel is replaced by plain torch. %s (see --check)", name, reason)
    return paged._replace(kernels=verifier.verified_kernels()), decodes


def _candidate_kernels(device: Device) -> Kernels:
    try:
        if device.is_gpu:
            return triton_kernels(device.processors)
        problem = unavailable_reason()
    except ImportError as error:
        problem = f"Triton is missing: {error} (see --check)"
    if problem:
        log.warning("SLOW PATH: plain torch computes attention. %s", problem)
        return REFERENCE_KERNELS
    return cpu_kernels()


def _decode(paged: PagedNetwork, model: ModelInfo, device: Device) -> list[tuple[Tensor, Tensor]]:
    """Runs a few short requests together. Gives the tokens up to each decode, and its logits."""
    runner = PagedRunner(paged, _CAPACITY, device)
    runner.caches.zero()
    scheduler = Scheduler(_CAPACITY, b"")
    for length in _PROMPT_TOKENS:
        prompt = tuple((length + 37 * position) % model.vocab_size for position in range(length))
        scheduler.add_request(Request(model, prompt, Sampling(temperature=0), 0, _REPLY_TOKENS, frozenset()))
    decodes = []
    while plan := scheduler.schedule():
        runner.forward(plan)
        for work, logits in zip(plan.work, runner.logits, strict=False):
            if work.tokens == 1:
                tokens = runner.sampler.rows.state.tokens[work.row, : work.start + 1]
                decodes.append((tokens.long(), logits.clone()))
        runner.sample(plan)
        scheduler.update_from_output(runner.collect())
    return decodes


def _own_logits(network: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = network(input_ids=tokens[None], use_cache=False, logits_to_keep=1).logits[0, -1]
    return logits


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Apart from an offset, which means nothing in logits and is large in some."""
    expected = expected[: len(found)].float()
    return float((found.float() - expected).std() / expected.std())
