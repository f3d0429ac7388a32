"""Times one CPU core's matmul in several formats: `python -m benchmarks.cpu_formats`. The weights are random."""

import time

import torch

from batching.layers.weight_buffers import WeightBuffers
from batching.ops.matmul.base import Matmul, MatmulTarget
from batching.ops.matmul.choice import MatmulChooser
from batching.ops.quantized import QuantizedMatrix
from batching.report import matrices

_FORMATS = "Q4_K", "GPTQ of 4 bits", "NVFP4 with a global scale", "EXL3 of 3.5 bits", "EXL3 of 4 bits", "EXL3 of 5 bits"
_SIDE = 4096
_COPIES = 8  # so that no cache holds the weights
_ROWS = 1, 8, 64
_RUNS = 5


def _seconds(matmuls: list[Matmul], x: torch.Tensor) -> float:
    start = time.thread_time()
    for matmul in matmuls:
        matmul(x)
    return (time.thread_time() - start) / len(matmuls)


def main() -> None:
    torch.set_num_threads(1)
    device = torch.device("cpu")
    print(f"Milliseconds for {_SIDE} by {_SIDE} weights, by rows of input {_ROWS}; the best of {_RUNS} runs.")
    for name in _FORMATS:
        matrix, _ = matrices.TYPES[name](_SIDE, _SIDE, device)
        assert isinstance(matrix, QuantizedMatrix)
        target = MatmulTarget(device, torch.float32, 1, (0, 0), WeightBuffers(device, 0).keep)
        chooser = MatmulChooser(["cpu"], "cpu", target)
        start = time.thread_time()
        matmuls = [chooser.build([matrix]) for _ in range(_COPIES)]
        packing = (time.thread_time() - start) / _COPIES
        best = [min(_seconds(matmuls, torch.randn(rows, _SIDE)) for _ in range(_RUNS)) for rows in _ROWS]
        print(f"{name:26}", *(f"{1000 * seconds:7.2f}" for seconds in best), f"  packed in {1000 * packing:.0f}")


if __name__ == "__main__":
    main()
