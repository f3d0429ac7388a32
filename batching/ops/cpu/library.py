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

_NEEDS = "They need Linux, AVX2 and a C compiler: `apt install gcc`, or name one in CC."
_HERE = Path(__file__).parent
_COMMON_FLAGS = "-O2", "-ftree-vectorize", "-fno-math-errno", "-fPIC", "-mavx2", "-mfma", "-mf16c"


class Unavailable(Exception):
    pass


def instruction_flags() -> tuple[str, ...]:
    """As torch chooses, so ATEN_CPU_CAPABILITY=avx2 holds here too."""
    level = torch.backends.cpu.get_cpu_capability()
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    if level == "AVX512":
        return "-mavx512f", "-mavx512bw", "-mavx512dq", *["-mavx512vnni"] * bool(features.get("avx512_vnni"))
    if level == "AVX2":
        return ("-mavxvnni",) * bool(features.get("avx_vnni"))
    raise Unavailable("torch finds no AVX2 in this processor")


@cache
def _library(flags: tuple[str, ...]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_COMMON_FLAGS, *flags]
    name = hashlib.sha256(repr((command, [file.read_bytes() for file in sorted(_HERE.glob("*.[ch]"))])).encode())
    path = platformdirs.user_cache_path("batching") / "kernels" / f"{name.hexdigest()[:16]}.so"
    try:
        if not path.exists():
            log.info("Building the CPU's kernels into %s.", path)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                built = Path(folder, path.name)
                _build(command, built)
                with atomic_write(path) as temporary:
                    shutil.copy(built, temporary)  # with its permissions, so that users can share a cache
        return ctypes.CDLL(str(path))
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"{command[0]} failed: {error.stderr.decode(errors='replace').strip()[-400:]}") from None
    except OSError as error:
        raise Unavailable(error) from None


def _build(command: list[str], library: Path) -> None:
    def compile_one(source: Path) -> Path:
        compiled = library.with_name(f"{source.stem}.o")
        subprocess.run([*command, "-c", source, "-o", compiled], capture_output=True, check=True)
        return compiled

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(_HERE.glob("*.c"), reverse=True)))  # the slowest come first
    subprocess.run([*command, "-shared", *objects, "-lm", "-o", library], capture_output=True, check=True)


def obstacle() -> str | None:
    """Why these kernels cannot run here, if so. The first call builds them."""
    try:
        _library(instruction_flags())
    except Unavailable as error:
        return f"The CPU's kernels are not available: {error}. {_NEEDS}"
    return None


def entry(name: str) -> Any:
    return _library(instruction_flags())[name]
