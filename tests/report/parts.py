"""Parts that misbehave. They import no torch, so their processes start quickly."""

import getpass
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

from batching.report.checks import CheckFailed, CheckSkipped


def pid():
    return f"process {os.getpid()}"


def machine(setup):
    def device():
        setup.facts.free_bytes = 1 << 40
        return "a stand-in"

    return {"device": device}


def sound(setup):
    return {f"check {number}": pid for number in range(5)}


def crashing(setup):
    def crash():
        server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(f"its server is {server.pid}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    return {"before": pid, "crash": crash, "after": pid}


def hanging(setup):
    def wait_for_ever():
        threading.Event().wait()

    return {"before": pid, "hang": wait_for_ever, "after": pid}


def poisoning(setup):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def fault():
        sys.modules["torch"] = SimpleNamespace(
            cuda=SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
        )
        return "it seemed fine"

    return {"before": pid, "fault": fault, "after": pid}


def wrong(setup):
    def differ():
        raise CheckFailed("it differs by 50%")

    def fall_back():
        logging.getLogger("batching.runtime").warning("SLOW PATH: a kernel is replaced.")
        return "right logits"

    return {"differs": differ, "raises": lambda: 1 / 0, "falls back": fall_back}


def lacking(setup):
    def lack():
        raise CheckSkipped("a library is not installed")

    return {"lacks": lack}


def talkative(setup):
    def tell():
        private = Path.home() / "models", getpass.getuser(), socket.gethostname(), __file__, setup.peer
        raise RuntimeError(f"{private} {list(os.environ.values())}")

    return {"tells": tell}


def reading(setup):
    """The test names the report's file as the peer."""
    return {"reads": lambda: f"it has {Path(setup.peer).read_text().count('sound: check')} results of that part"}
