"""Checks each kernel that is not a matmul against its reference, and that a CUDA graph can be captured."""

from dataclasses import fields, replace
from functools import partial

import torch

from batching.ops.kernel_verifier import KernelVerifier
from batching.ops.kernels import REFERENCE_KERNELS, Kernels, triton_kernels
from batching.ops.triton.launch import Launch, intercept_launches
from batching.report.checks import CheckFailed, Checks, Setup
from batching.report.dtypes import choose_dtypes, require_triton
from batching.runtime import install_check


def checks(setup: Setup) -> Checks:
    listed: Checks = {}
    for dtype_name, dtype in choose_dtypes(setup).items():
        for kernel in fields(Kernels):
            listed[f"{kernel.name} in {dtype_name}"] = partial(_compare_with_reference, setup, kernel.name, dtype)
    listed["a graph"] = partial(_capture_graph, setup)
    return listed


def _capture_graph(setup: Setup) -> str:
    install_check.capture_a_graph(setup.device)
    return "it was captured and replayed"


def _compare_with_reference(setup: Setup, name: str, dtype: torch.dtype) -> str:
    """Only one kernel runs, so that a fault is that one's."""
    require_triton(setup, dtype)
    candidate = getattr(triton_kernels(setup.device.processors), name)
    verifier = KernelVerifier(replace(REFERENCE_KERNELS, **{name: candidate}))
    launched: dict[str, None] = {}  # an ordered set

    def record_and_run(launch: Launch) -> None:
        launched[launch.kernel.fn.__name__] = None
        launch.run()

    torch.manual_seed(0)
    with intercept_launches(record_and_run):
        install_check.call_each_kernel(verifier.kernels, setup.device, dtype)
    if name in verifier.failures:
        raise CheckFailed(verifier.failures[name])
    if not launched:
        raise CheckFailed("it was never launched")
    return f"{', '.join(launched)} agreed with the reference"
