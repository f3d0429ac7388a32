"""Builds the C files into a library in the user's cache, once for each version of them and each instruction set."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch

from batching.atomic import atomic_write

log = logging.getLogger(__name__)

_REQUIREMENTS = "They need Linux, AVX2 and a C compiler: `apt install gcc`, or name one in CC."
_SOURCE_FOLDER = Path(__file__).parent
_COMMON_FLAGS = "-O2", "-ftree-vectorize", "-fno-math-errno", "-fPIC", "-mavx2", "-mfma", "-mf16c"


class KernelsUnavailable(Exception):
    """This is raised when the library cannot be built or loaded on this machine."""


def instruction_flags() -> tuple[str, ...]:
    """The compiler's flags for the instruction set that torch chooses, so ATEN_CPU_CAPABILITY=avx2 holds here too."""
    level = torch.backends.cpu.get_cpu_capability()
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    if level == "AVX512":
        flags = "-mavx512f", "-mavx512bw", "-mavx512dq"
        return (*flags, "-mavx512vnni") if features.get("avx512_vnni") else flags
    if level == "AVX2":
        return ("-mavxvnni",) if features.get("avx_vnni") else ()
    raise KernelsUnavailable("torch finds no AVX2 in this processor")


@cache
def load_library(flags: tuple[str, ...]) -> ctypes.CDLL:
    """Builds it first, unless the cache has it."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *_COMMON_FLAGS, *flags]
    sources = [file.read_bytes() for file in sorted(_SOURCE_FOLDER.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((command, sources)).encode()).hexdigest()
    path = platformdirs.user_cache_path("batching") / "kernels" / f"{digest[:16]}.so"
    try:
        if not path.exists():
            log.info("Building the CPU's kernels into %s.", path)
            _build(command, path)
        return ctypes.CDLL(str(path))
    except subprocess.CalledProcessError as error:
        output = error.stderr.decode(errors="replace").strip()
        raise KernelsUnavailable(f"{command[0]} failed: {output[-400:]}") from None
    except OSError as error:
        raise KernelsUnavailable(error) from None


def _build(command: list[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:

        def compile_one(source: Path) -> Path:
            compiled = Path(folder, f"{source.stem}.o")
            subprocess.run([*command, "-c", source, "-o", compiled], capture_output=True, check=True)
            return compiled

        sources = sorted(_SOURCE_FOLDER.glob("*.c"), reverse=True)  # the slowest come first
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        linked = Path(folder, path.name)
        subprocess.run([*command, "-shared", *objects, "-lm", "-o", linked], capture_output=True, check=True)
        with atomic_write(path) as temporary:
            shutil.copy(linked, temporary)  # with its permissions, so that users can share a cache


def unavailable_reason() -> str | None:
    """Why these kernels cannot run here, if so. The first call builds them."""
    try:
        load_library(instruction_flags())
    except KernelsUnavailable as error:
        return f"The CPU's kernels are not available: {error}. {_REQUIREMENTS}"
    return None


def symbol(name: str) -> Any:
    """A function of the library."""
    return load_library(instruction_flags())[name]
