"""A model's file is rewritten during its load, or after it. Neither ends the process or mixes two models."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from batching.checkpoint import mmap
from batching.checkpoint.safetensors.tensors import TensorReader
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from tests.support.direct import InlineContext, describe, load, logits_at
from tests.support.files import TINY, variant
from tests.support.gguf import ENDS, RECITER
from tests.support.hf_models import written
from tests.support.server import wait_until

TOKENS = list(range(10, 50))


@pytest.fixture(params=["gguf", "safetensors"])
def copy(request, tmp_path):
    """A model, and its file of weights."""
    if request.param == "gguf":
        return (shutil.copyfile(RECITER, tmp_path / "m.gguf"),) * 2
    return variant(tmp_path / "m"), tmp_path / "m" / "model.safetensors"


@pytest.fixture(params=[True, False], ids=["leased", "read"])
def leases(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(mmap, "take_read_lease", lambda file: False)


def load_while(model, change):
    """From the second layer on, `change` comes before each job of the device's, whose tensors are mapped by then."""

    class Context(InlineContext):
        has_begun = False

        def report(self, stage, done, total):
            self.has_begun |= done > 0

        def on_device(self, job):
            if self.has_begun:
                change()
            return job()

    backend = TorchBackend(Device())
    backend.open(describe(model), backend.free_bytes({})).load(Context())


def test_a_file_that_is_cut_short_fails_the_load(copy, leases):
    model, file = copy

    def cut():
        with suppress(BlockingIOError):  # a writer that waits would wait for this very thread
            os.close(os.open(file, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK))

    with pytest.raises(ModelError, match=r"cut short|changed while"):
        load_while(model, cut)


def test_a_writer_waits_for_the_mapped_tensor(tmp_path):
    file = shutil.copyfile(RECITER, tmp_path / "m.gguf")
    stored = open_source(file).tensors["lm_head.weight"]
    expected, mapped = mmap.read_bytes(stored), mmap.map_bytes(stored)

    def has_a_writer():
        with file.open("rb") as opened:
            return not mmap.take_read_lease(opened)

    with subprocess.Popen([sys.executable, "-c", "import sys; open(sys.argv[1], 'wb')", file]) as writer:
        wait_until(lambda: has_a_writer() or writer.poll() is not None)
        assert torch.equal(mapped, expected)
        del mapped
    with pytest.raises(ModelError, match="cut short"):
        mmap.map_bytes(stored)


def test_a_load_without_leases_gives_the_same_logits(copy, monkeypatch):
    expected = logits_at(load(copy[0]), TOKENS, ENDS)
    monkeypatch.setattr(mmap, "take_read_lease", lambda file: False)
    assert torch.equal(logits_at(load(copy[0]), TOKENS, ENDS), expected)


def test_tensors_at_odd_offsets_are_aligned(tmp_path):
    file = variant(tmp_path / "m") / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    file.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    found = TensorReader(file.parent).mapped("lm_head.weight")
    assert found.data_ptr() % 2 == 0 and torch.equal(found, load_file(TINY / "model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize("kind", ["native", "transformers"])
def test_a_loaded_model_no_longer_depends_on_its_file(kind, tmp_path):
    folder = variant(tmp_path / "m", TINY) if kind == "native" else written(tmp_path, "vaultgemma")
    runner, file = load(folder), folder / "model.safetensors"
    expected = logits_at(runner, TOKENS, ENDS)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_NONBLOCK), "wb") as opened:  # no lease is left either
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(logits_at(runner, TOKENS, ENDS), expected)
