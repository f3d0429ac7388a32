"""The one place where a matrix gets its matmul backend."""

import importlib
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.errors import ModelError, NotDeterministic
from batching.logs import WarnOnce
from batching.ops.cpu.matmul import CpuEmbeddingTable
from batching.ops.expert_records import RecordWriter
from batching.ops.kernel_verifier import require_agreement
from batching.ops.matmul import reference
from batching.ops.matmul.base import (
    ExpertMatmul,
    ExpertWeights,
    GroupedMatmulBackend,
    Matmul,
    MatmulBackend,
    MatmulTarget,
    concatenate_matmuls,
    inputs_of,
)
from batching.ops.matmul.cpu import CpuMatmulBackend
from batching.ops.matmul.dense import dense_matmul
from batching.ops.matmul.looped import looped_experts
from batching.ops.matmul.looped_records import looped_records
from batching.ops.matmul.trellis import is_trellis
from batching.ops.quantized import Matrix, QuantizedMatrix
from batching.ops.reference.moe import Routes

log = logging.getLogger(__name__)

# Module and class. A module is imported when first needed, as most need a library that may be absent.
_BACKENDS = {
    "humming": ("batching.ops.matmul.humming", "HummingMatmulBackend"),
    "triton": ("batching.ops.triton.matmul", "TritonMatmulBackend"),
    "exllamav2": ("batching.ops.matmul.exllamav2", "Exllamav2MatmulBackend"),
    "cpu": ("batching.ops.matmul.cpu", "CpuMatmulBackend"),
    "dequantized": ("batching.ops.matmul.dense", "DequantizedMatmulBackend"),
    "torch": ("batching.ops.matmul.reference", "ReferenceMatmulBackend"),
}
# Under the same names, those that run EXL3.
_TRELLIS_BACKENDS = {
    "triton": ("batching.ops.triton.trellis_matmul", "TritonTrellisBackend"),
    "cpu": ("batching.ops.cpu.trellis", "CpuTrellisBackend"),
    "dequantized": _BACKENDS["dequantized"],
    "torch": _BACKENDS["torch"],
}
UNPROBED_BACKENDS = "cpu", "dequantized", "torch"  # a CPU would spend seconds on each shape; `--check` tries its kernel
_WITHOUT_EXPERTS = "humming", "exllamav2"
_WITH_RECORDS = "triton", "torch"  # for experts in host memory
_BATCH_INVARIANT = "triton", "cpu"
INSTALL_HINTS = {
    "humming": 'Install it with `pip install ".[cu13]"`, or `".[cu12]"` if torch is built for CUDA 12.',
    "triton": "Install a CUDA build of torch, which brings Triton.",
    "exllamav2": 'Install it with `pip install ".[exllamav2]"`; it needs CUDA\'s compiler, nvcc.',
}
# One batch size for each range that some backend has a kernel of its own for.
PROBED_TOKENS = 1, 13, 29, 61, 125, 253, 300
PROBED_SLOTS = 7, 13, 23  # for each expert, on average
_PROBED_TOP_K = 2
_SAMPLE_TOKENS = 7


class MatmulFailure(Exception):
    """A MatmulFailure names a backend that raised or gave a wrong result, so that the load can go on without it."""

    def __init__(self, backend_name: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.backend_name = backend_name


@contextmanager
def _as_matmul_failure(backend_name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # other kernels would fare no better
        raise
    except Exception as error:
        raise MatmulFailure(backend_name, error) from None


@dataclass(frozen=True, slots=True)
class MatmulProbe:
    """A MatmulProbe lets the warm-up compare one matmul with its reference, for all matrices of its kind."""

    backend_name: str  # the backend's name
    multiply: Callable[[Tensor], Tensor]  # takes indices of a few sample tokens, repeated to fill a batch
    expected: Tensor  # for those few
    batch_sizes: Sequence[int]
    batch_invariant: bool = False  # whether a token must then get the same bits at each size

    def run(self, compare: bool = True) -> None:
        first_token: Tensor | None = None
        for tokens in self.batch_sizes:
            rows = torch.arange(tokens, device=self.expected.device) % _SAMPLE_TOKENS
            with _as_matmul_failure(self.backend_name):
                found = self.multiply(rows)
                if compare:
                    require_agreement(found, self.expected[rows].view_as(found))
            if compare and self.batch_invariant:
                copies = found.view(tokens, -1)[::_SAMPLE_TOKENS]
                first_token = copies[0] if first_token is None else first_token
                if not (copies == first_token).all():
                    raise NotDeterministic(f"a matmul on this GPU rounds a token otherwise in a batch of {tokens}")


class MatmulChooser:
    """A MatmulChooser builds each of a model's matmuls with the first of the named backends that supports its weights.

    A backend that is not installed is skipped with a warning, unless it is the `required` one.
    """

    def __init__(self, backend_names: Sequence[str], required: str, target: MatmulTarget) -> None:
        self.used: Counter[str] = Counter()  # quantized matrices, by backend
        self.probes: dict[Hashable, MatmulProbe] = {}
        self.capturable = True  # whether a graph can hold every matmul built so far: none reads a tensor on the host
        self._backend_names = backend_names
        self._required = required
        self._target = target
        self._backends: dict[tuple[str, str], MatmulBackend | None] = {}  # by module and class
        self._warn_once = WarnOnce(log)

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        """One fused matmul for quantized matrices that share their input and its order."""
        stretches = [list(alike) for _, alike in groupby(parts, is_trellis)]
        if len(stretches) > 1:
            return concatenate_matmuls(list(map(self.build, stretches)))
        for name in self._backend_names:
            backend = self._backend(name, is_trellis(parts[0]))
            if backend is None or not self._is_supported(name, backend.unsupported_reason(parts)):
                continue
            with _as_matmul_failure(name):
                matmul = backend.build(parts)
            self.used[name] += len(parts)
            self._add_probe(name, matmul, parts)
            return matmul
        raise ModelError("No kernel can run its quantized weights.")

    def build_dense(self, weights: Sequence[Tensor]) -> Matmul:
        """One fused matmul for unquantized matrices, [outputs, inputs], that share their input."""
        cpu = self._cpu_backend()
        if cpu and self._is_supported("cpu", cpu.unsupported_reason(weights)):
            return cpu.build(weights)
        fused = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
        if self._target.batch_invariant:
            return self.build_shared(self._target.keep(fused.to(self._target.dtype)))
        return dense_matmul(fused, self._target)

    def build_shared(self, weight: Tensor) -> Matmul:
        """The matmul of an unquantized matrix that is in the weight buffers already, as tied embeddings are."""
        if not self._target.batch_invariant:
            return lambda x: F.linear(x, weight)
        if "triton" not in self._backend_names or not self._backend("triton"):
            raise NotDeterministic(f"plain torch would multiply by a matrix of shape {tuple(weight.shape)}")
        from batching.ops.triton.dense_matmul import invariant_matmul  # torch's CPU build comes without Triton

        matmul = invariant_matmul(weight, self._target)
        key = "triton", weight.shape
        if key not in self.probes:
            x = self._sample_tokens(weight.shape[1])
            self.probes[key] = MatmulProbe("triton", lambda rows: matmul(x[rows]), x @ weight.T, PROBED_TOKENS, True)
        return matmul

    def build_table(self, matrix: Matrix) -> CpuEmbeddingTable | None:
        """Embeddings that can double as a tied LM head, where the kernels have such a layout for them."""
        cpu = self._cpu_backend()
        return cpu.build_table(matrix) if cpu else None

    def build_experts(
        self,
        projections: Sequence[Sequence[Matrix]],
        count: int,
        bias: Tensor | None,
        records: RecordWriter | None = None,
    ) -> ExpertMatmul:
        """One matmul for an MoE layer's projections that share their input. See ExpertWeights for the arguments."""
        if bias is not None:
            bias = self._target.keep(bias.to(self._target.dtype))
        experts = ExpertWeights(projections, count, bias, records)
        quantized_matrices = count * sum(isinstance(pieces[0], QuantizedMatrix) for pieces in projections)
        for name in self._backend_names:
            matmul = self._build_experts_with(name, experts)
            if matmul is None:
                continue
            if quantized_matrices:
                self.used[name] += quantized_matrices
            return matmul
        raise ModelError("No kernel can run its experts.")

    def _build_experts_with(self, name: str, experts: ExpertWeights) -> ExpertMatmul | None:
        has_trellis = any(is_trellis(piece) for pieces in experts.projections for piece in pieces)
        backend = None if name in _WITHOUT_EXPERTS else self._backend(name, has_trellis)
        if backend is None or (experts.records and name not in _WITH_RECORDS):
            return None
        if not isinstance(backend, GroupedMatmulBackend):
            self.capturable = False
            if experts.records:
                return looped_records(experts, self._target)
            return looped_experts(experts, backend.build, partial(dense_matmul, target=self._target))
        if not self._is_supported(name, backend.unsupported_experts_reason(experts)):
            return None
        with _as_matmul_failure(name):
            matmul = backend.build_experts(experts)
        self._add_experts_probe(name, matmul, experts)
        return matmul

    def _is_supported(self, name: str, unsupported_reason: str | None) -> bool:
        if unsupported_reason:
            self._warn_once(f"{name}'s kernels are not used where {unsupported_reason}.", topic=name)
        return unsupported_reason is None

    def _cpu_backend(self) -> CpuMatmulBackend | None:
        return CpuMatmulBackend(self._target) if "cpu" in self._backend_names else None

    def _backend(self, name: str, for_trellis: bool = False) -> MatmulBackend | None:
        if self._target.batch_invariant and name not in _BATCH_INVARIANT:
            raise NotDeterministic(f"some of its weights would need the {name} matmuls, whose sums follow the batch")
        location = (_TRELLIS_BACKENDS if for_trellis else _BACKENDS).get(name)
        if location is None:
            self._is_supported(name, "the weights are in EXL3")
            return None
        if location not in self._backends:
            self._backends[location] = self._import_backend(name, *location)
        return self._backends[location]

    def _import_backend(self, name: str, module_name: str, class_name: str) -> MatmulBackend | None:
        try:
            backend_class: Callable[[MatmulTarget], MatmulBackend] = getattr(
                importlib.import_module(module_name), class_name
            )
        except Exception as error:  # exllamav2 compiles while it is imported
            problem = f"{name}'s kernels are not available ({error}). {INSTALL_HINTS[name]}"
            if name == self._required:
                raise ModelError(problem) from None
            log.warning("%s", problem)
            return None
        return backend_class(self._target)

    def _add_probe(self, name: str, matmul: Matmul, parts: Sequence[QuantizedMatrix]) -> None:
        key = name, tuple((part.layout, part.outputs) for part in parts)
        if name in UNPROBED_BACKENDS or key in self.probes:
            return
        x = self._sample_tokens(parts[0].inputs)
        expected = reference.multiply(x.float(), parts)
        self.probes[key] = MatmulProbe(
            name, lambda rows: matmul(x[rows]), expected, PROBED_TOKENS, self._target.batch_invariant
        )

    def _add_experts_probe(self, name: str, matmul: ExpertMatmul, experts: ExpertWeights) -> None:
        key = name, experts.layout
        if name in UNPROBED_BACKENDS or key in self.probes:
            return
        x = self._sample_tokens(inputs_of(experts.projections[0][0]))
        # The slots go in turn to the first, the middle and the last expert.
        slots = torch.arange(_SAMPLE_TOKENS * _PROBED_TOP_K, device=x.device, dtype=torch.int32)
        chosen = (slots % 3 * (experts.count - 1) // 2).view(_SAMPLE_TOKENS, _PROBED_TOP_K)
        weights = torch.ones_like(chosen, dtype=torch.float32)
        expected = reference.expert_matmul(experts)(x.float(), Routes(chosen, weights))
        cached = [experts.records.sample(chosen)] if experts.records else []

        def multiply(rows: Tensor) -> Tensor:
            return matmul(x[rows], Routes(chosen[rows], weights[rows]), *cached)

        batch_sizes = [per_expert * experts.count // _PROBED_TOP_K for per_expert in PROBED_SLOTS]
        self.probes[key] = MatmulProbe(
            name, multiply, expected.view(_SAMPLE_TOKENS, -1), (1, *batch_sizes), self._target.batch_invariant
        )

    def _sample_tokens(self, inputs: int) -> Tensor:
        x = torch.randn(_SAMPLE_TOKENS, inputs, generator=torch.Generator().manual_seed(0), device="cpu")
        return x.to(self._target.device, self._target.dtype)
