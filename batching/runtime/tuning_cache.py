"""Where to keep what a load has learned about a GPU: its launch shapes, and the kernels that fault on it."""

import ctypes
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from batching import __version__


def gpu_cache_folder(gpu_name: str) -> Path:
    """Another driver, Triton or release of this server gets another folder, and so learns everything anew."""
    name = f"{gpu_name} driver {driver_version()} triton {triton_version()} batching {__version__}"
    return platformdirs.user_cache_path("batching") / "gpus" / re.sub(r"[^\w.]+", "-", name)


@cache
def driver_version() -> str:
    """torch does not tell it. NVML comes with the driver, under WSL too."""
    with suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        text = ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0:
            status = nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
            if status == 0:
                return text.value.decode()
    with suppress(OSError):  # a container may have been given CUDA alone
        number = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number)) == 0:
            return f"cuda{number.value}"
    return "unknown"


def triton_version() -> str:
    if not find_spec("triton"):
        return "none"
    try:
        import triton
    except ImportError:  # the load reports that
        return "broken"
    return str(triton.__version__)
