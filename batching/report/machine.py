"""The report's first part: it lists the versions and the hardware, and measures the device's memory bandwidth."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil
import torch

from batching.errors import DeviceError
from batching.memory.ledger import GIB
from batching.report.checks import CheckFailed, Checks, Setup
from batching.report.parts import IS_CLONE, ROOT
from batching.runtime import install_check
from batching.runtime.device import Device

_PACKAGES = "torch", "triton", "humming-kernels", "exllamav2", "transformers", "gguf", "numpy"
# No serial number, UUID or list of processes.
_GPU_FIELDS = "name,driver_version,memory.used,memory.total,power.limit,clocks.max.sm,clocks.max.memory,compute_mode"


def checks(setup: Setup) -> Checks:
    listed: Checks = {"versions": _versions, "host": _host}
    if not setup.is_rehearsal:
        listed |= {"installation": _installation, "nvidia-smi": _nvidia_smi}
    return listed | {"device": partial(_device, setup), "bandwidth": partial(_bandwidth, setup)}


def copy_bytes_per_s(device: Device) -> float:
    """Read and written. The buffers are far larger than the device's caches."""
    size_bytes = GIB if device.is_gpu else GIB // 8
    source, target = torch.ones(2, size_bytes, dtype=torch.uint8, device=device.torch)
    if device.is_gpu:
        source.random_()  # a GPU may compress constant memory
    target.copy_(source)
    return 2 * len(source) / device.time(lambda: target.copy_(source))


def bus_bytes_per_s(device: Device) -> float:
    """From pinned host memory to the device."""
    source = device.pin(torch.ones(GIB // 4 if device.is_gpu else GIB // 64, dtype=torch.uint8))
    target = torch.empty_like(source, device=device.torch)
    return len(source) / device.time(lambda: target.copy_(source, non_blocking=True))


def _versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    if IS_CLONE:
        with suppress(OSError, subprocess.SubprocessError):
            command = "git", "describe", "--always", "--dirty", "--exclude=*"
            commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
            versions.append(f"commit {commit.stdout.strip()}")
    return ", ".join(versions)


def _host() -> str:
    processor = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = match[1]
    memory_gib = psutil.virtual_memory().total / GIB
    return f"{platform.system()} {platform.release()}, {processor}, {os.cpu_count()} threads, {memory_gib:.0f} GiB"


def _installation() -> str:
    findings = install_check.check_install(wants_gpu=True) + install_check.check_compiler()
    problems = [f"{each.subject}: {each.state}. Fix: {each.fix}" for each in findings if each.fix]
    if problems:
        raise CheckFailed("\n".join(problems))
    return "; ".join(f"{each.subject}: {each.state}" for each in findings)


def _nvidia_smi() -> str:
    command = "nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv"
    try:
        table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise CheckFailed(str(error)) from None
    return f"its GPUs\n{table}"


def _open_device(setup: Setup) -> Device:
    try:
        device = setup.device
    except DeviceError as error:
        raise CheckFailed(str(error)) from None
    if not (device.is_gpu or setup.is_rehearsal):
        raise CheckFailed("torch finds no GPU. To rehearse the report without one, add --device cpu")
    return device


def _device(setup: Setup) -> str:
    device = _open_device(setup)
    setup.facts.device = str(device.torch)
    setup.facts.free_bytes = max(1, device.free_bytes({}))
    free = f"{setup.facts.free_bytes / GIB:.1f} GiB free"
    if not device.is_gpu:
        return f"{device.name}, {free}"
    major, minor = device.capability
    return f"{device.name}, sm_{major}{minor}, {device.processors} SMs, {free}"


def _bandwidth(setup: Setup) -> str:
    setup.facts.bytes_per_s = copy_bytes_per_s(_open_device(setup))
    return f"a copy reads and writes {setup.facts.bytes_per_s / 1e9:,.0f} GB/s"
