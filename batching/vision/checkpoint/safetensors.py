"""The vision tower in a folder of safetensors files."""

import json
from collections.abc import Iterator
from pathlib import Path

from batching.checkpoint.gguf.header import GgufTensor
from batching.checkpoint.safetensors.source import read_json, weight_files
from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.vision.checkpoint.stored import TowerFiles, TowerTensor, canonical_name

_MOST_HEADER_BYTES = 100 << 20  # the format's own limit


def read_folder_tower(source: Source) -> TowerFiles | None:
    if not source.config.get("vision_config"):
        return None
    stated = read_json(source.path / "processor_config.json").get("image_processor")
    if not stated:
        stated = read_json(source.path / "preprocessor_config.json")
    processor_config = {key: value for key, value in stated.items() if value is not None}
    tensors = {}
    for path in weight_files(source.path):
        for name, stored in list_tensors(path):
            tensors[canonical_name(name)] = TowerTensor((stored,))
    return TowerFiles(source.config, processor_config, tensors, is_gguf=False)


def list_tensors(path: Path) -> Iterator[tuple[str, GgufTensor]]:
    """The plain types have the same names as in GGUF, and the others get none. The library would not give offsets."""
    try:
        with path.open("rb") as file:
            length = min(_MOST_HEADER_BYTES, int.from_bytes(file.read(8), "little"))
            header = json.loads(file.read(length))
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is damaged or incomplete: {error}") from None
    for name, entry in header.items():
        if name != "__metadata__":
            (start, end), kind = entry["data_offsets"], entry["dtype"] * (entry["dtype"] in ("F32", "F16", "BF16"))
            yield name, GgufTensor(path, 8 + length + start, end - start, kind, tuple(entry["shape"]) or (1,), False)
