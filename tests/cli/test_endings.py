"""How a process ends, and what it leaves: signals, a lost device, a full disk."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import psutil
import pytest

from batching.registry.store import Entry, read_registry
from batching.scheduling.kv_cache.disk_cache import DiskCache
from tests.support.files import ANSWERS, COUNT, ROOT, TINY, register
from tests.support.gated import GatedBackend
from tests.support.server import PATIENCE_S, serve, server_process, user, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these are POSIX's signals and limits")


def patched(prelude):
    """The server's command, after some code that injects a fault."""
    return sys.executable, "-c", f"{prelude}\nfrom batching.cli.server import main\nmain()"


def refuses_connections(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


def test_sigterm_stops_admitting_lets_a_reply_finish_and_exits_0(tmp_path):
    tenth_step_reads_a_line = """
import itertools, sys
from batching.runtime.runner import DecoderRunner as Runner
steps, forward = itertools.count(), Runner.forward
Runner.forward = lambda *given: (next(steps) == 9 and sys.stdin.readline(), forward(*given))
"""
    flags = "--model", TINY, "--registry", tmp_path / "r.json", "--shutdown-grace", PATIENCE_S
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT}
    with server_process(*flags, command=patched(tenth_step_reads_a_line), **pipes) as server:
        stream = server.chat(COUNT, stream=True)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server))
        print(file=server.process.stdin, flush=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == ANSWERS[COUNT]
        log = server.process.communicate(timeout=PATIENCE_S)[1]
    assert server.process.returncode == 0 and "Shutting down" in log and "Traceback" not in log


def test_requests_that_outlast_the_grace_are_told_so(caplog):
    backend = GatedBackend()
    with ThreadPoolExecutor() as threads, serve(TINY, backend=backend, max_batch_size=1, shutdown_grace=0) as server:
        backend.steps.allow(5)
        stream = server.chat(COUNT, stream=True)
        waiting = threads.submit(server.post, "messages", model=server.model, messages=user(COUNT), max_tokens=9)
        wait_until(lambda: server.scheduler.waiting)
        server.stop()
        with pytest.raises(openai.APIError, match="--shutdown-grace"):
            list(stream)
        assert waiting.result().status_code == 503 and "Retry-After" in waiting.result().headers
        backend.steps.allow(None)
    assert "ERROR" not in caplog.text


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_stop_during_the_first_load_is_no_failure():
    (backend := GatedBackend()).loads.allow(0)
    with ThreadPoolExecutor() as threads, serve(TINY, backend=backend, wait=False, shutdown_grace=0) as server:
        early = threads.submit(server.post, "completions", prompt="x")
        wait_until(lambda: backend.loads.held and len(server.engine.queue.waiters) == 2)
        server.stop()
        assert early.result().status_code == 503
        backend.loads.allow(None)


# A prompt that starts with token 77 loses the device. The server then stops only after it has read a line.
LOSING = """
import threading, torch
from batching.server.service import Service
from batching.runtime.device import Device
from batching.runtime.sampling.sequence_states import SequenceStates

def fail(*given):
    raise RuntimeError("CUDA error: unspecified launch failure")

def admit(rows, admission, admit=SequenceStates.admit):
    if admission.tokens[0] == 77 and rows.state.seeds.is_cuda:
        rows.state.seeds[torch.tensor([1 << 20], device="cuda")] = 0  # a real assertion in a kernel
    elif admission.tokens[0] == 77:
        Device.record_event = Device.wait_between = Device.release_memory = fail
    admit(rows, admission)

SequenceStates.admit = admit
Service.stop = lambda service, stop=Service.stop: threading.Thread(target=lambda: (input(), stop(service))).start()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_lost_device_fails_every_request_shows_in_health_and_ends_the_process(device, tmp_path):
    register(registry := tmp_path / "r.json", "other", Entry(model_dir=TINY.with_name("tiny-gptq")))
    flags = "--model", TINY, "--registry", registry, "--device", device, "--cache-tokens", 4096
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT}
    prelude = f"{LOSING}\nimport batching.server.service\nbatching.server.service.LINGER_S = 0"
    with server_process(*flags, command=patched(prelude), **pipes) as server:
        answers = [
            server.post("completions", prompt=[77]),
            server.post("completions", prompt="x", stream=True),
            server.post("completions", prompt="x", model="other"),
            server.http.post("/unload"),
        ]
        for answer in answers:
            assert answer.status_code == 503 and "has lost" in answer.json()["error"]["message"]
        health = server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "lost")
        log = server.process.communicate("\n", timeout=PATIENCE_S)[1]
    assert server.process.returncode == 1 and "error: The server has lost" in log


def limited(size, dies):
    """Python ignores the signal of a write past the limit. By default it kills, in the middle of that write."""
    return f"""
import resource, signal, sys
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {dies} else signal.SIG_IGN)
"""


@pytest.mark.parametrize("dies", [False, True], ids=["full disk", "killed"])
def test_a_write_that_is_cut_short_leaves_the_registry_whole(dies, tmp_path):
    register(registry := tmp_path / "r.json", "old", Entry(model_dir=TINY))
    before, code = registry.read_bytes(), f"{limited(100, dies)}\nfrom batching.cli.create_model import main\nmain()"
    command = sys.executable, "-c", code, "--registry", registry, "--no-ollama", "--model-dir", TINY, "new"
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=PATIENCE_S)
    left_bytes = [path.stat().st_size for path in tmp_path.glob("r.json.*.new")]
    if dies:
        assert done.returncode == -signal.SIGXFSZ and left_bytes == [100]
    else:
        assert f"Cannot write {registry}" in done.stderr and not left_bytes
    assert registry.read_bytes() == before
    register(registry, "new", Entry(model_dir=TINY))
    assert list(read_registry(registry)) == ["old", "new"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets one process set the limits of another")
def test_a_full_disk_and_then_kill_9_leave_the_prompt_cache_whole(tmp_path):
    flags = "--model", TINY, "--registry", tmp_path / "r.json", "--cache-dir", tmp_path, "--prompt-cache-memory", 0
    with server_process(*flags, stderr=subprocess.PIPE) as server:
        limit = partial(psutil.Process(server.process.pid).rlimit, psutil.RLIMIT_FSIZE)
        limit((1000, psutil.RLIM_INFINITY))
        assert server.say(COUNT) == ANSWERS[COUNT]
        server.http.post("/sleep")
        assert any("prompt cache cannot be written" in line for line in server.process.stderr)
        assert server.say(COUNT) == ANSWERS[COUNT]
        limit((psutil.RLIM_INFINITY,) * 2)
        server.complete([5] * 2000, max_tokens=1)
        wait_until(lambda: len(list(tmp_path.rglob("*.kv"))) > 9)
        server.process.kill()
    for draft in tmp_path.rglob("*.new"):  # a young one is kept, as it may be another server's
        os.utime(draft, (0, 0))
    disk = DiskCache(tmp_path, 1 << 30)
    stored = list((tmp_path / "prompts").iterdir())
    assert len(stored) > 9 and all(asyncio.run(disk.get(bytes.fromhex(path.stem))) for path in stored)
    disk.close()
