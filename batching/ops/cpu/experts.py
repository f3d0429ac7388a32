"""Calls experts.c, which multiplies by experts in host memory where they lie, in a GPU's layout."""

import struct

import torch
from torch import Tensor

from batching.ops.cpu.calls import address, bind_kernel, new_output
from batching.ops.matmul.planes import PlaneKind
from batching.ops.matmul.records import DenseSection, RepackedSection
from batching.ops.matmul.repack import tag

_FLOAT_TYPES = torch.float32, torch.float16, torch.bfloat16  # in the order of the enum in vectors.h
_KIND = struct.Struct("9i16f")


def can_read(section: object) -> bool:
    """Not FP8, ggml's grid types, or a matrix of several runs."""
    if isinstance(section, DenseSection):
        return section.inputs % 16 == 0 and section.outputs % 16 == 0
    if not isinstance(section, RepackedSection) or section.has_several_runs:
        return False
    return all(isinstance(kind, PlaneKind) and not kind.fp8 for kind in section.kinds)


class RecordMatmul:
    """A RecordMatmul multiplies by one section of a layer's records, which are [experts, lines, words]."""

    def __init__(self, records: Tensor, section: object, bias: Tensor | None) -> None:
        assert can_read(section)
        bias = None if bias is None else bias.float().contiguous()
        self._kept_alive: list[object] = [records, section, bias]
        layout: tuple[int, ...]
        if isinstance(section, DenseSection):
            layout = 0, 0, 0, 0, section.first_byte, _FLOAT_TYPES.index(section.dtype)
        else:
            assert isinstance(section, RepackedSection)
            packed = b"".join(_pack_kind(kind) for kind in section.kinds if isinstance(kind, PlaneKind))
            kinds = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
            self._kept_alive.append(kinds)
            layout = address(section.table), *section.table.shape[1:], address(kinds), 0, 0
        self._inputs = section.inputs
        self._outputs = section.outputs
        sizes = records[0].nbytes, len(records), self._inputs, self._outputs
        self._weights = address(records), *sizes, *layout, address(bias)
        self._multiply = bind_kernel("multiply_records", integers=17)

    def __call__(self, x: Tensor, experts: Tensor, out: Tensor | None = None) -> Tensor:
        """From float32 [tokens or slots, inputs] to [slots, outputs], with zeros for a slot whose expert is -1."""
        slots = experts.numel()
        out = new_output(slots, self._outputs) if out is None else out
        if x.shape[1] != self._inputs or out.shape != (slots, self._outputs):
            raise ValueError(f"the experts take {self._inputs} inputs and give {self._outputs} outputs")
        self._multiply(*self._weights, address(x), address(out), address(experts), len(x), slots)
        return out


def _pack_kind(kind: PlaneKind) -> bytes:
    """`Kind` in experts.c."""
    pairs = zip(kind.low_bytes.to_bytes(16, "little"), kind.high_bytes.to_bytes(16, "little"), strict=True)
    stored = bytearray(byte for pair in pairs for byte in pair)
    codebook = torch.frombuffer(stored, dtype=torch.bfloat16 if kind.bf16 else torch.float16).float() - kind.offset
    widths = kind.low, kind.high, kind.groups, kind.qparam_bits
    flags = kind.zeros, kind.minimums, kind.fp8_scales, bool(kind.high_bytes)
    return _KIND.pack(tag(kind), *widths, *flags, *codebook.tolist())
