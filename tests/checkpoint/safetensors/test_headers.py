"""Each tensor is found at its offset, and a damaged file is refused by name."""

import pytest
import torch
from safetensors.torch import save_file

from batching.checkpoint.safetensors.headers import read_header
from batching.checkpoint.safetensors.tensors import TensorReader
from batching.errors import ModelError

TENSORS = {
    "lm_head.weight": torch.arange(15.0).view(3, 5).bfloat16(),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 4),
    "flags": torch.tensor([True, False, True]),
    "fp8": torch.arange(5.0).to(torch.float8_e4m3fn),
    "fp4": torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(TENSORS, path, {"format": "pt"})
    return path


def test_tensors_of_every_size_are_found_at_their_offsets(file):
    found = {tensor.name: list(tensor.read()) for tensor in read_header(file)}
    assert found == {name: tensor.flatten().view(torch.uint8).tolist() for name, tensor in TENSORS.items()}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: data + b"\0"],
    ids=["empty", "cut in the header", "cut in a tensor", "bytes after the last tensor"],
)
def test_a_damaged_file_is_refused(damage, file):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged or incomplete"):
        read_header(file)


def test_a_file_that_is_replaced_after_it_was_listed_is_not_read_at_the_old_offsets(file):
    reader = TensorReader(file.parent)
    save_file(TENSORS | {"more": torch.ones(64)}, file)
    with pytest.raises(ModelError, match="changed while it was being read"):
        reader.copied("lm_head.weight")
