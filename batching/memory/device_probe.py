"""Finds this machine's devices and their sizes without torch, through nvidia-smi."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple

import psutil

from batching.memory.devices import choose_devices
from batching.memory.ledger import CPU_DEFAULTS, GIB, GPU_DEFAULTS, gpu_budget
from batching.settings import ServerSettings
from batching.types.memory import DeviceSpace

_SYSTEM_BYTES = GIB


class IdleDevice(NamedTuple):
    """An IdleDevice is a device as it would be if nothing else used it."""

    space: DeviceSpace
    total_bytes: int


class Bus(NamedTuple):
    """A Bus is the PCIe link between a GPU and the host."""

    generation: int
    lanes: int

    @property
    def bytes_per_s(self) -> float:
        """Of a large copy, which gets 25 GB/s from PCIe 4 x16."""
        return 25e9 * 2.0 ** (self.generation - 4) * self.lanes / 16


class _Gpu(NamedTuple):
    """A _Gpu is one line of nvidia-smi's list."""

    name: str
    total_mib: int


def probe_devices(settings: ServerSettings) -> list[IdleDevice]:
    """In the order in which a model fills them. A limit stands for the device's size."""
    gpus = [] if settings.device == "cpu" else _list_gpus()
    gpu_count = len(gpus)
    if settings.gpu_split or (settings.memory_limit and settings.device):  # these describe GPUs that need not be here
        last_named = max(map(int, re.findall(r"\d+", settings.device or "")), default=0)
        gpu_count = max(gpu_count, len(settings.gpu_split), last_named + 1)

    devices = []
    for index, limit_gib, note in choose_devices(settings, gpu_count, "nvidia-smi lists"):
        if index is None:
            total_bytes = int(limit_gib * GIB) if limit_gib else psutil.virtual_memory().total
            space = DeviceSpace(f"the CPU{note}", False, CPU_DEFAULTS, total_bytes)
        else:
            gpu = gpus[index] if index < len(gpus) else _Gpu("a GPU", 0)
            total_bytes = int(limit_gib * GIB) if limit_gib else gpu.total_mib << 20
            size = f" ({gpu.total_mib / 1024:.0f} GiB)" if gpu.total_mib else ""
            space = DeviceSpace(f"{gpu.name}{size}{note}", True, GPU_DEFAULTS, gpu_budget(total_bytes, 0))
        devices.append(IdleDevice(space, total_bytes))
    return devices


def idle_host_bytes() -> int:
    """What would be available in host memory beside the operating system and the server."""
    return int(psutil.virtual_memory().total) - _SYSTEM_BYTES


def probe_bus() -> Bus:
    """That of the first GPU. Where nvidia-smi does not tell, it is the most common one."""
    for generation, lanes in _query_gpus("pcie.link.gen.max,pcie.link.width.max")[:1]:
        if generation.isdigit() and lanes.isdigit():
            return Bus(int(generation), int(lanes))
    return Bus(4, 16)


def can_build_cpu_kernels() -> bool:
    """Only a load builds the CPU's kernels, so this goes by what they need."""
    compiler = shlex.split(os.environ.get("CC") or "cc")[0]
    return sys.platform == "linux" and platform.machine() == "x86_64" and bool(shutil.which(compiler))


def _list_gpus() -> list[_Gpu]:
    try:
        return [_Gpu(name, int(total_mib)) for name, total_mib in _query_gpus("name,memory.total")]
    except ValueError:
        return []


def _query_gpus(two_fields: str) -> list[tuple[str, str]]:
    command = ["nvidia-smi", f"--query-gpu={two_fields}", "--format=csv,noheader,nounits"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        command.append(f"--id={visible}")
    try:
        listed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    lines = (line.rpartition(",") for line in listed.splitlines())
    return [(first, second.strip()) for first, _, second in lines]
