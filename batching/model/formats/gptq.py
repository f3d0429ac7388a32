"""GPTQ: one width, with a scale and a zero point for each group."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.errors import ModelError
from batching.ops.quantized import Quantized, Run, pack, unpack

VARIANTS = "gptq", "gptq_v2"
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def variant(config: Mapping[str, Any]) -> str:
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    # The shapes give width and group size, which a config may set layer by layer.
    words, scales = tensors["qweight"], tensors["scales"].half()
    bits = len(words) * 32 // inputs
    if bits not in (2, 3, 4, 8) or words.dtype != torch.int32:
        raise ModelError(f"{len(words)} rows of {words.dtype} are no GPTQ matrix of {inputs} inputs.")
    group_size = inputs if len(scales) == 1 else 1 << (-(-inputs // len(scales)) - 1).bit_length()

    order = None
    if (groups := tensors.get("g_idx")) is not None:
        group_size = int((groups == 0).sum())
        regular = torch.arange(inputs, device=groups.device) // group_size
        if not torch.equal(groups.long(), regular):  # act-order: sort the rows, so that a group's are adjacent
            order = groups.argsort(stable=True)
            if not torch.equal(groups[order].long(), regular):
                raise ModelError("Its g_idx makes groups of unequal size.")
            words = torch.cat([pack(unpack(part, bits)[order], bits) for part in words.split(1024, dim=1)], dim=1)
    if -(-inputs // group_size) != len(scales):
        raise ModelError(f"It has {len(scales)} rows of scales for {inputs} inputs in groups of {group_size}.")

    zeros = _zero_points(tensors["qzeros"], bits, stored_minus_one=variant(config) == "gptq")
    symmetric = bool((zeros == 1 << (bits - 1)).all())
    run = Run(bits, group_size, words, scales, None if symmetric else zeros)
    return Quantized((run,), None if order is None else order.int())


def _zero_points(words: Tensor, bits: int, stored_minus_one: bool) -> Tensor:
    if not stored_minus_one:
        return unpack(words.T, bits).T
    if bits == 3:
        return (unpack(words.T, bits).T + 1) & 7
    # The one was taken from the whole word, so a zero point of 0 borrowed from its neighbour.
    return unpack((words + _ONES[bits]).T, bits).T
