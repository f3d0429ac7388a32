"""A kernel that takes down the CUDA context or the process is named, and later starts do without it."""

import dataclasses
import os
import signal
import subprocess
import sys

import pytest
import torch

from batching.engine.device_thread import DeviceThread
from batching.errors import DeviceLost
from batching.ops.kernels import REFERENCE_KERNELS
from batching.ops.matmul.choice import MatmulProbe
from batching.ops.triton.launch import launch
from batching.runtime import install_check, kernel_warmup
from batching.runtime.kernel_faults import KernelFault, KernelFaults
from tests.support.devices import HarshBackend, PaddingGPU
from tests.support.direct import load, logits_at, relative_error
from tests.support.files import MODELS, ROOT, TINY


class FragileGPU(PaddingGPU):
    """As on a GPU, a fault shows only at the next wait, and then at every one."""

    def __init__(self, folder):
        super().__init__()
        self.cache_folder, self.has_faulted = folder, False

    def synchronize(self):
        if self.has_faulted:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with TORCH_USE_CUDA_DSA")

    release_memory = synchronize

    def __getitem__(self, grid):
        """It is also the kernel that faults, so that a dry run spares it."""
        return lambda **options: setattr(self, "has_faulted", True)

    def kernels(self, faulty):
        def fault(*arguments):
            launch(self, (1,))
            return getattr(REFERENCE_KERNELS, faulty)(*arguments)

        return dataclasses.replace(HarshBackend().candidate_kernels(), **{faulty: fault})


def backend_with(faulty, folder):
    gpu = FragileGPU(folder)
    backend = HarshBackend(gpu)
    backend.candidate_kernels = lambda: gpu.kernels(faulty)
    return backend


def test_the_error_names_the_kernel_and_the_next_start_replaces_it_until_the_driver_changes(tmp_path, caplog):
    backend = backend_with("activate", tmp_path / "old driver")
    with DeviceThread(backend) as thread, pytest.raises(DeviceLost, match=r"activate kernel faulted .*illegal memory"):
        thread.submit(load, TINY, backend).result()
    assert "The next start runs without it" in caplog.text and "SLOW PATH" not in caplog.text

    runner = load(TINY, backend_with("activate", tmp_path / "old driver")).inner
    assert (
        runner.kernels.activate is REFERENCE_KERNELS.activate and runner.kernels.attend is not REFERENCE_KERNELS.attend
    )
    assert "SLOW PATH: the activate kernel is replaced by plain torch. It faulted" in caplog.text
    assert relative_error(logits_at(runner, [9, 8], [2]), logits_at(load(TINY), [9, 8], [2])) < 0.02

    with pytest.raises(KernelFault):
        load(TINY, backend_with("activate", tmp_path / "new driver"))


def test_a_family_of_matmuls_that_faults_is_left_out(triton, tmp_path, monkeypatch, caplog):
    gpu = FragileGPU(tmp_path)
    monkeypatch.setattr(MatmulProbe, "run", lambda probe, compare=True: setattr(gpu, "has_faulted", True))
    with pytest.raises(KernelFault, match="triton_matmul"):
        load(MODELS / "tiny-gptq", HarshBackend(gpu), kernels="triton")
    gpu = FragileGPU(tmp_path)
    load(TINY, HarshBackend(gpu))
    assert "SLOW PATH" not in caplog.text, "a 16-bit model has no use for them"
    load(MODELS / "tiny-gptq", HarshBackend(gpu), kernels="triton")
    assert "SLOW PATH: triton's quantized matmuls are replaced. It faulted" in caplog.text


def test_an_earlier_fault_and_a_plain_error_are_not_recorded(tmp_path):
    gpu = FragileGPU(tmp_path)
    with pytest.raises(ValueError, match="no kernel image"), KernelFaults(gpu).guard("attend"):
        raise ValueError("no kernel image")
    gpu.has_faulted = True
    with pytest.raises(RuntimeError, match="illegal"), KernelFaults(gpu).guard("attend"):
        pass
    assert "attend" not in KernelFaults(gpu)


def test_a_fault_is_named_even_if_it_cannot_be_recorded(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KernelFault, match=r"activate kernel .* --kernels torch"):
        load(TINY, backend_with("activate", tmp_path / "file"))


# Each line on its input names a signal. A fork then gets that signal in the middle of a kernel.
VICTIM = """
import os, pathlib, resource, sys
from batching.runtime.device import Device
from batching.runtime.kernel_faults import KernelFaults
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
device = Device()
device.cache_folder = pathlib.Path(sys.argv[1])
for line in sys.stdin:
    kernel, number = line.split()
    if not os.fork():
        with KernelFaults(device).guard(kernel):
            os.kill(os.getpid(), int(number))
    print(os.wait()[1] & 127, flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_crash_counts_at_once_and_a_kill_the_second_time(tmp_path):
    gpu, pipes = FragileGPU(tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", VICTIM, tmp_path], cwd=ROOT, **pipes) as victim:

        def after(kernel, number):
            print(kernel, int(number), file=victim.stdin, flush=True)
            assert int(victim.stdout.readline()) == number
            return KernelFaults(gpu)

        assert "Segmentation fault" in after("attend", signal.SIGSEGV).reason("attend")
        faults = after("sample", signal.SIGKILL)
        assert "sample" not in faults
        with faults.guard("sample"):
            assert "sample" not in KernelFaults(gpu), "a living process is no casualty"
        faults.clear_suspects()
        assert "sample" not in after("sample", signal.SIGKILL)
        assert "two starts were killed" in after("sample", signal.SIGKILL).reason("sample")
    assert sorted(file.name for file in (tmp_path / "faults").glob("*.*")) == ["attend.fault", "sample.fault"]


def test_check_prints_a_fault_and_goes_on_to_the_other_kernels_in_its_next_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(install_check, "check_matmul", lambda family, device: None)
    monkeypatch.setattr(install_check, "capture_a_graph", lambda device: None)
    printed = []
    for gpu in (FragileGPU(tmp_path), FragileGPU(tmp_path)):
        monkeypatch.setattr(install_check, "open_device", lambda name, gpu=gpu: gpu)
        monkeypatch.setattr(install_check, "triton_kernels", lambda processors, gpu=gpu: gpu.kernels("convolve"))
        assert not install_check.check(None)
        printed.append(capsys.readouterr().out)
    assert all("PROBLEM convolve kernel" in each for each in printed) and "convolve.fault" in printed[1]
    assert ["ok      sample kernel" in each for each in printed] == [False, True]


@pytest.mark.parametrize("failing", ["enter_thread", "pin"])
def test_check_prints_any_other_error_of_the_gpu(failing, tmp_path, monkeypatch, capsys):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA error: out of memory")

    gpu = FragileGPU(tmp_path)
    monkeypatch.setattr(gpu, failing, fail)
    monkeypatch.setattr(install_check, "open_device", lambda name: gpu)
    monkeypatch.setattr(install_check, "triton_kernels", lambda processors: HarshBackend().candidate_kernels())
    assert not install_check.check(None) and "out of memory" in capsys.readouterr().out


def test_kernels_torch_replaces_every_kernel(monkeypatch, caplog):
    monkeypatch.delattr(kernel_warmup.Warmup, "compile")
    assert load(MODELS / "tiny-gptq", HarshBackend(), kernels="torch").inner.kernels is REFERENCE_KERNELS
    assert "SLOW PATH: plain torch replaces every kernel" in caplog.text
