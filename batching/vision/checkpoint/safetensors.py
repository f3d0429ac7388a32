"""The vision tower in a folder of safetensors files."""

from batching.checkpoint.gguf.header import GgufTensor
from batching.checkpoint.safetensors.headers import TensorHeader, read_header
from batching.checkpoint.safetensors.source import read_json, weight_files
from batching.checkpoint.source import Source
from batching.vision.checkpoint.stored import TowerFiles, TowerTensor, canonical_name


def read_folder_tower(source: Source) -> TowerFiles | None:
    if not source.config.get("vision_config"):
        return None
    stated = read_json(source.path / "processor_config.json").get("image_processor")
    if not stated:
        stated = read_json(source.path / "preprocessor_config.json")
    processor_config = {key: value for key, value in stated.items() if value is not None}
    tensors = {}
    for path in weight_files(source.path):
        for header in read_header(path):
            tensors[canonical_name(header.name)] = TowerTensor((_as_gguf_tensor(header),))
    return TowerFiles(source.config, processor_config, tensors, is_gguf=False)


def _as_gguf_tensor(header: TensorHeader) -> GgufTensor:
    """Both formats name and store the float types alike, so one reader serves the towers of both."""
    return GgufTensor(header.path, header.offset, header.size_bytes, header.dtype, header.shape or (1,))
