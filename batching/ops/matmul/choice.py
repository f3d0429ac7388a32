"""The one place where a quantized matrix gets its kernel."""

import importlib
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from batching.errors import ModelError
from batching.logs import WarnOnce
from batching.ops.cpu.matmul import CpuTable
from batching.ops.matmul import reference
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, GroupedMatmulBackend, Matmul, MatmulBackend, Target
from batching.ops.matmul.cpu import CpuMatmulBackend
from batching.ops.matmul.dense import dense_matmul
from batching.ops.matmul.looped import looped, natural
from batching.ops.quantized import Matrix, Quantized
from batching.ops.reference.moe import Routes
from batching.ops.verify import require_agreement

log = logging.getLogger(__name__)

# Module and class. A module is imported when first needed, as most need a library that may be absent.
_FAMILIES = {
    "humming": ("batching.ops.matmul.humming", "HummingMatmulBackend"),
    "triton": ("batching.ops.triton.matmul", "TritonMatmulBackend"),
    "exllamav2": ("batching.ops.matmul.exllamav2", "Exllamav2MatmulBackend"),
    "cpu": ("batching.ops.matmul.cpu", "CpuMatmulBackend"),
    "dequantized": ("batching.ops.matmul.dense", "DequantizedMatmulBackend"),
    "torch": ("batching.ops.matmul.reference", "ReferenceMatmulBackend"),
}
_UNPROBED = "cpu", "dequantized", "torch"  # a CPU would spend seconds on each shape; `--check` tries its kernel
_WITHOUT_EXPERTS = "humming", "exllamav2"
INSTALL_HINTS = {
    "humming": 'Install it with `pip install ".[cu13]"`, or `".[cu12]"` if torch is built for CUDA 12.',
    "triton": "Install a CUDA build of torch, which brings Triton.",
    "exllamav2": 'Install it with `pip install ".[exllamav2]"`; it needs CUDA\'s compiler, nvcc.',
}
# One batch for each range that some family has a kernel of its own for.
_PROBED_TOKENS = 1, 13, 29, 61, 125, 253, 300
_PROBED_SLOTS = 7, 13, 23  # for each expert, on average
_SAMPLES = 7


class MatmulFailure(Exception):
    def __init__(self, family: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.family = family


@contextmanager
def _blaming(family: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # other kernels would fare no better
        raise
    except Exception as error:
        raise MatmulFailure(family, error) from None


@dataclass(frozen=True, slots=True)
class Probe:
    """Stands for all matrices of one shape and layout."""

    family: str
    multiply: Callable[[Tensor], Tensor]  # takes indices of a few sample tokens, repeated to fill a batch
    expected: Tensor  # for those few
    batches: Sequence[int]

    def run(self, compare: bool = True) -> None:
        for tokens in self.batches:
            rows = torch.arange(tokens, device=self.expected.device) % _SAMPLES
            with _blaming(self.family):
                found = self.multiply(rows)
                if compare:
                    require_agreement(found, self.expected[rows].view_as(found))


class MatmulChooser:
    """Gives each matrix to the first of `families` that has no objection; `required` must at least be installed."""

    def __init__(self, families: Sequence[str], required: str, target: Target) -> None:
        self.used: Counter[str] = Counter()
        self._families = families
        self._required = required
        self._target = target
        self._opened: dict[str, MatmulBackend | None] = {}
        self._warn_once = WarnOnce(log)
        self._capturable = True
        self.probes: dict[Hashable, Probe] = {}

    def build(self, parts: Sequence[Quantized]) -> Matmul:
        for family in self._families:
            if (matmuls := self._open(family)) is None:
                continue
            if self._accepts(family, matmuls.objection(parts)):
                return self._build(family, matmuls, parts)
        raise ModelError("No kernel can run its quantized weights.")

    def build_dense(self, weights: Sequence[Tensor]) -> Matmul:
        """One matmul for unquantized matrices, [outputs, inputs], that share their input."""
        cpu = self._cpu()
        if cpu and self._accepts("cpu", cpu.objection(weights)):
            return cpu.build(weights)
        return dense_matmul(torch.cat(list(weights)) if weights[1:] else weights[0], self._target)

    def build_table(self, matrix: Matrix) -> CpuTable | None:
        """Embeddings that can double as the head, where the kernels have such a layout for them."""
        cpu = self._cpu()
        return cpu.build_table(matrix) if cpu else None

    def _cpu(self) -> CpuMatmulBackend | None:
        return CpuMatmulBackend(self._target) if "cpu" in self._families else None

    def build_experts(self, projections: Sequence[Sequence[Matrix]], count: int, bias: Tensor | None) -> ExpertMatmul:
        """One matmul for projections that share their input, each in pieces of whole experts.

        An expert's outputs are its projections' side by side. `bias` is [count, outputs].
        """
        target = self._target
        experts = ExpertWeights(projections, count, None if bias is None else target.keep(bias.to(target.dtype)))
        matrices = count * sum(isinstance(pieces[0], Quantized) for pieces in projections)
        for family in self._families:
            if family in _WITHOUT_EXPERTS or (matmuls := self._open(family)) is None:
                continue
            if not isinstance(matmuls, GroupedMatmulBackend):
                dense, self._capturable = partial(dense_matmul, target=target), False
                matmul = looped([natural(each, matmuls.build, dense) for each in experts.apart()], experts.bias)
            elif self._accepts(family, matmuls.objection_to_experts(experts)):
                with _blaming(family):
                    matmul = matmuls.build_experts(experts)
                key = family, experts.layout
                if family not in _UNPROBED and key not in self.probes:
                    self.probes[key] = self._probe_of_experts(family, matmul, experts)
            else:
                continue
            self.used += Counter({family: matrices})
            return matmul
        raise ModelError("No kernel can run its experts.")

    @property
    def capturable(self) -> bool:
        """Whether a graph can hold every matmul built so far: none reads a tensor on the host."""
        return self._capturable

    def _accepts(self, family: str, objection: str | None) -> bool:
        if objection:
            self._warn_once(f"{family}'s kernels are not used where {objection}.", topic=family)
        return objection is None

    def _open(self, family: str) -> MatmulBackend | None:
        if family not in self._opened:
            module, name = _FAMILIES[family]
            try:
                matmuls = getattr(importlib.import_module(module), name)
            except Exception as error:  # exllamav2 compiles while it is imported
                problem = f"{family}'s kernels are not available ({error}). {INSTALL_HINTS[family]}"
                if family == self._required:
                    raise ModelError(problem) from None
                log.warning("%s", problem)
                matmuls = None
            self._opened[family] = matmuls and matmuls(self._target)
        return self._opened[family]

    def _build(self, family: str, matmuls: MatmulBackend, parts: Sequence[Quantized]) -> Matmul:
        with _blaming(family):
            matmul = matmuls.build(parts)
        self.used[family] += len(parts)
        key = family, tuple((part.layout, part.outputs) for part in parts)
        if family not in _UNPROBED and key not in self.probes:
            x = self._samples(parts[0].inputs)
            self.probes[key] = Probe(
                family, lambda rows: matmul(x[rows]), reference.multiply(x.float(), parts), _PROBED_TOKENS
            )
        return matmul

    def _probe_of_experts(self, family: str, matmul: ExpertMatmul, experts: ExpertWeights) -> Probe:
        piece, count = experts.projections[0][0], experts.count
        x = self._samples(piece.shape[1] if isinstance(piece, Tensor) else piece.inputs)
        # Each token visits two of the first, the middle and the last expert.
        chosen = (torch.arange(2 * _SAMPLES, device=x.device, dtype=torch.int32) % 3 * (count - 1) // 2).view(-1, 2)
        weights = torch.ones_like(chosen, dtype=torch.float32)
        expected = reference.of_experts(experts)(x.float(), Routes(chosen, weights)).view(_SAMPLES, -1)
        batches = 1, *(slots * count // 2 for slots in _PROBED_SLOTS)
        return Probe(family, lambda rows: matmul(x[rows], Routes(chosen[rows], weights[rows])), expected, batches)

    def _samples(self, inputs: int) -> Tensor:
        x = torch.randn(_SAMPLES, inputs, generator=torch.Generator().manual_seed(0), device="cpu")
        return x.to(self._target.device, self._target.dtype)
