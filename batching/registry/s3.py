"""Models under an s3:// prefix."""

from pathlib import Path
from typing import BinaryIO, cast

from batching.checkpoint.gguf.files import by_tag, part_names
from batching.errors import BatchingError, ModelError
from batching.registry.downloads import Check, Choose, Downloads, choose_files

_RANGE_BYTES = 1 << 22


def fetch(url: str, downloads: Downloads, check: Check, choose: Choose = choose_files) -> Path:
    """`url` is a prefix, a prefix with `:TAG`, or a GGUF object."""
    from fsspec.callbacks import TqdmCallback
    from s3fs import S3FileSystem

    prefix, _, tag = url.removeprefix("s3://").rstrip("/").partition(":")
    gguf_name = ""
    if prefix.endswith(".gguf"):
        prefix, _, gguf_name = prefix.rpartition("/")
    bucket = S3FileSystem(skip_instance_cache=True)

    def get(names: list[str], folder: Path) -> None:
        for name in names:
            path = folder / name
            if path.exists():
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = Path(f"{path}.part")  # a fixed name, so that the next try overwrites what a killed one left
            with TqdmCallback({"desc": name, "unit": "B", "unit_scale": True}) as progress:
                bucket.get_file(f"{prefix}/{name}", str(partial), callback=progress)
            if partial.stat().st_size != objects[name]["size"]:
                raise ModelError(f"{name} in {url} changed while it was downloading. Try again.")
            partial.replace(path)

    def open_file(name: str) -> BinaryIO:
        return cast(BinaryIO, bucket.open(f"{prefix}/{name}", block_size=_RANGE_BYTES))

    try:
        objects = {key.removeprefix(f"{prefix}/"): each for key, each in bucket.find(prefix, detail=True).items()}
        names = [name for name in objects if not gguf_name or name in part_names(gguf_name)]
        if not names:
            raise ModelError(f"There is nothing at {url}.")
        tags = by_tag(names)
        has_safetensors = any(name.endswith(".safetensors") for name in names)
        if not tag and len(tags) == 1 and not has_safetensors:
            [tag] = tags
        small, weights = choose(f"s3://{prefix}", names, tag)
        version = repr([(objects[name].get("ETag"), objects[name]["size"]) for name in small + weights])
        return downloads.fetch(prefix, version, small, weights, get, open_file, check)
    except BatchingError:
        raise
    except KeyError as part:
        raise ModelError(f"{url} lacks {part}.") from None
    except Exception as error:  # those of s3fs, botocore and aiohttp share no base class
        raise ModelError(
            f"Cannot download {url}: {error}. See the AWS_* variables, such as AWS_ENDPOINT_URL."
        ) from None
