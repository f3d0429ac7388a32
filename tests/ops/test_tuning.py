"""Launch shapes are timed once, with a timer that the tests supply."""

import pytest
import torch

from batching.ops.kernel_verifier import require_agreement
from batching.ops.triton import tuning
from batching.ops.triton.tuning import Tuner, tuned
from batching.runtime import tuning_cache

CPU = torch.device("cpu")


class Wrapper:
    """A kernel's wrapper whose shapes take the given seconds."""

    def __init__(self, **seconds):
        self.seconds, self.ran, self.timed = seconds, [], []

    def __call__(self, key="key", device=CPU):
        tuned(device, key, tuple(self.seconds), self.run_shape)
        return self.ran[-1]

    def run_shape(self, shape):
        self.ran.append(shape)
        if shape == "too_big":
            raise RuntimeError("out of shared memory")
        return torch.ones(3) * (2 if shape == "wrong" else 1)

    def timer(self, job):
        job()
        self.timed.append(self.ran[-1])
        return self.seconds[self.ran[-1]]

    def restart(self, file):
        """The tuner of a new process."""
        tuning.forget_choices()
        self.ran, self.timed = [], []
        return Tuner(CPU, file, self.timer, require_agreement)


@pytest.fixture
def file(tmp_path):
    yield tmp_path / "gpu" / "tuning.json"
    tuning.forget_choices()


def test_the_fastest_shape_is_timed_once_and_kept_for_the_next_start(file):
    wrapper = Wrapper(default=3, fast=1, slow=5)
    tuner = wrapper.restart(file)
    with tuner.listing():
        wrapper()
    assert (sorted(wrapper.ran), wrapper.timed, tuner.needs_timing) == (["default", "fast", "slow"], [], True)
    with tuner.timing():
        assert wrapper() == wrapper() == "fast"
    assert wrapper.timed == ["default", "fast", "slow"]
    assert (wrapper(), wrapper("other key"), wrapper(device=torch.device("meta"))) == ("fast", "default", "default")

    tuner = wrapper.restart(file)
    with tuner.listing():
        wrapper()
    assert (wrapper(), wrapper.ran, wrapper.timed, tuner.needs_timing) == ("fast", ["fast"] * 2, [], False)


def test_a_shape_that_is_in_use_stays(file):
    wrapper = Wrapper(default=3, fast=1)
    tuner = wrapper.restart(file)
    assert wrapper() == "default"
    with tuner.timing():
        assert wrapper() == "default"
    assert not wrapper.timed and not file.exists()


def test_a_shape_must_run_agree_and_lead_clearly(file, caplog):
    wrapper = Wrapper(default=1, too_big=0.1, wrong=0.1, close=0.99)
    with wrapper.restart(file).timing():
        assert wrapper() == "default"
    assert "too_big is not used" in caplog.text and "wrong is not used" in caplog.text


def test_new_candidates_are_timed_and_old_choices_are_kept(file):
    before, after = Wrapper(default=3, fast=2), Wrapper(default=3, fast=2, faster=1)
    for wrapper, best in ((before, "fast"), (after, "faster")):
        with wrapper.restart(file).timing():
            assert wrapper() == best
    with before.restart(file).timing():
        assert (before(), before.timed) == ("fast", [])


@pytest.mark.parametrize("content", [b'{"cut', b"[1]", b"\xff\x00"])
def test_a_damaged_file_is_replaced(content, file):
    file.parent.mkdir()
    file.write_bytes(content)
    wrapper = Wrapper(default=3, fast=1)
    for timed in (["default", "fast"], []):
        with wrapper.restart(file).timing():
            assert (wrapper(), wrapper.timed) == ("fast", timed)


def test_an_unwritable_folder_is_no_failure(file, caplog):
    file.parent.touch()
    wrapper = Wrapper(default=3, fast=1)
    with wrapper.restart(file).timing():
        wrapper()
    assert wrapper() == "fast" and "could not be saved" in caplog.text


def test_each_gpu_driver_triton_and_release_has_its_own_folder(monkeypatch):
    folders = {tuning_cache.gpu_cache_folder(name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200")}
    for name, value in (("driver_version", lambda: "1.2"), ("triton_version", lambda: "0.1"), ("__version__", "9")):
        monkeypatch.setattr(tuning_cache, name, value)
        folders.add(tuning_cache.gpu_cache_folder("NVIDIA H200"))
    assert len(folders) == 5
