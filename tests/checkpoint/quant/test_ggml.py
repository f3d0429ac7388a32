import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from batching.checkpoint.quant import ggml, packing
from batching.ops.quantized import QuantizedMatrix
from tests.support.files import MODELS

CPU = torch.device("cpu")
TYPES = [kind.name for kind in gguf.GGMLQuantizationType]


def by_gguf(name, rows):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[name]).astype(np.float32))


def random_rows(name, outputs, inputs):
    """Random bytes, less the blocks whose scales are too large or not a number."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    count = outputs * inputs // weights
    blocks = np.random.default_rng(0).integers(256, size=(8 * count, size), dtype=np.uint8)
    return blocks[(by_gguf(name, blocks).abs() < 6e4).all(1).numpy()][:count].reshape(outputs, -1)


def assert_decodes_as_gguf_does(name, rows):
    expected = by_gguf(name, rows)
    matrix = ggml.decode(name, torch.from_numpy(rows), expected.shape[1], CPU)
    assert isinstance(matrix, QuantizedMatrix) == (name in ggml.QUANTIZED_TYPES)
    if isinstance(matrix, QuantizedMatrix):
        torch.testing.assert_close(matrix.dequantize().T, expected, rtol=0, atol=1e-37)
        assert matrix.blocks.data.nbytes == rows.nbytes
    else:
        assert torch.equal(matrix.float(), expected)


@pytest.mark.parametrize("name", [name for name in TYPES if ggml.decodable(name)])
def test_random_blocks_decode_as_the_gguf_package_does(name, monkeypatch):
    monkeypatch.setattr(packing, "SLICE_WEIGHTS", 8 * 768)
    assert_decodes_as_gguf_does(name, random_rows(name, 19, 768))


def test_blocks_that_llama_quantize_wrote_decode_as_the_gguf_package_does():
    written = load_file(MODELS / "formats" / "ggml-blocks.safetensors")
    assert written.keys() >= {"Q4_K", "IQ4_XS", "IQ3_S", "TQ2_0"}
    for name, rows in written.items():
        assert_decodes_as_gguf_does(name, rows)


def test_only_what_the_gguf_package_cannot_dequantize_is_not_decodable():
    refused = [name for name in TYPES if not ggml.decodable(name)]
    assert "Q8_K" in refused and not ggml.decodable("QuantError")
    for name in refused:
        with pytest.raises(NotImplementedError):
            by_gguf(name, np.zeros((1, 1), np.uint8))
