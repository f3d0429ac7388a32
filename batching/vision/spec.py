"""The record with which a family in `batching.models` describes its vision tower, which transformers runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from torch import Tensor

Json = dict[str, Any]
ImageLayout = list[str | int]  # what stands for an image in a prompt: text, and runs of so many embeddings
# From transformers' model, an image's inputs and torch.cat, which family files cannot import: the image's embeddings.
Embed = Callable[[Any, Mapping[str, "Tensor"], Callable[..., "Tensor"]], list["Tensor"]]

MAX_ASPECT_RATIO = 200  # Qwen's processor refuses a thinner image


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TowerSpec:
    """A TowerSpec says what transformers needs to run a vision tower, and which tokens stand for an image."""

    model_class: str  # transformers' classes are <model_class>Config and <model_class>Model
    modules: tuple[str, ...]  # the children of that model that make up the tower
    processor_class: str  # its class is <processor_class>ImageProcessorPil, which needs no torchvision
    preprocessing: Json  # the processor's arguments
    resize: Callable[["Picture"], "Picture"] | None = None  # before the processor
    inputs: tuple[str, ...]  # what the tower takes of the processor's results, besides the pixels
    layout: Callable[[Mapping[str, Any]], ImageLayout]  # from those results, what takes the marker's place
    image_token: str  # the token that a template writes for an image
    placeholder_token: str  # the token that stands for an embedding
    frame: str = "{}"  # what a template writes around the marker
    max_image_tokens: int  # embeddings for one image
    patches_per_token: int
    max_aspect_ratio: int = MAX_ASPECT_RATIO  # of an image that the processor takes
    extra_workspace: int = 0  # activations for each patch, beyond those of a plain vision transformer
    grid_columns: Callable[[Mapping[str, Any]], int] | None = None  # for M-RoPE: from the inputs, embeddings per row
    deepstack_layers: int = 0  # each embedding is followed by so many features of its size, for the first layers
    embed: Embed | None = None  # in place of the model's `get_image_features`
