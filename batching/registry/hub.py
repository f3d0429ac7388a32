"""Models named by a Hugging Face id."""

import re
from pathlib import Path

from batching.errors import ModelError, UnknownModel


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def download(repository: str) -> Path:
    """Into Hugging Face's own cache, with its progress bars and the user's token. No pickle or code is fetched."""
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        folder = huggingface_hub.snapshot_download(
            repository,
            allow_patterns=["*.json", "*.jinja", "*.safetensors"],
            ignore_patterns=["*/*", "consolidated*"],  # second copies of the weights
        )
    except GatedRepoError:
        raise ModelError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # its errors share no base class
        found = (
            "has no such model, or it is private" if isinstance(error, RepositoryNotFoundError) else f"says: {error}"
        )
        raise UnknownModel(
            f"{repository} is neither registered nor a folder, and Hugging Face {found}. "
            "Register a model with create_model.py."
        ) from None
    return Path(str(folder))
