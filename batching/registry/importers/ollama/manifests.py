"""Ollama's manifests, from its registry or from a store on disk."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

from batching.errors import ModelError
from batching.registry.importers.ollama.values import OllamaValues

REGISTRY = "https://registry.ollama.ai"
_TIMEOUT_S = 3
_MOST_BYTES = 1 << 22
_FIELD_OF = {
    "template": "template",
    "prompt": "template",
    "system": "system",
    "params": "params",
    "messages": "messages",
}
_READ_ERRORS = OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError


def from_registry(url: str, name: str) -> OllamaValues:
    """It sends the name. Raises unless the registry gives all of it."""
    model, _, tag = name.partition(":")
    base = f"{url.rstrip('/')}/v2/{quote(model if '/' in model else f'library/{model}')}"

    def get(route: str) -> bytes:
        accepted = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
        with urlopen(Request(f"{base}/{route}", headers=accepted), timeout=_TIMEOUT_S) as answer:
            return bytes(answer.read(_MOST_BYTES))

    try:
        manifest = json.loads(get(f"manifests/{quote(tag or 'latest')}"))
        return _imported(manifest, lambda digest: get(f"blobs/{digest}"))
    except _READ_ERRORS as error:
        why = "it has no such model" if getattr(error, "code", None) == 404 else error
        raise ModelError(f"Nothing is imported for {name} from {url}: {why}. --no-ollama skips this step.") from None


def from_store(store: Path, manifest_path: Path) -> tuple[Path, OllamaValues]:
    """The GGUF blob, and what goes with it."""

    def blob(digest: str) -> Path:
        return store / "blobs" / _blob_name(digest)

    try:
        manifest = json.loads(manifest_path.read_bytes())
        layers = _layers(manifest)
        if "model" not in layers:
            raise ModelError("It has no GGUF weights here, as with Ollama's cloud and MLX models.")
        if "adapter" in layers:
            raise ModelError("It needs a LoRA adapter in GGUF, and only those that PEFT saves are supported.")
        return blob(layers["model"]), _imported(manifest, lambda digest: blob(digest).read_bytes())
    except _READ_ERRORS as error:
        raise ModelError(f"Cannot read {manifest_path} and its layers: {error}") from None


def projectors_in_store(blob: Path) -> list[Path]:
    """Those that a manifest lists together with this model."""
    if blob.parent.name != "blobs":
        return []
    found = []
    for path in sorted(blob.parent.parent.glob("manifests/*/*/*/*")):
        with suppress(*_READ_ERRORS):  # it is another model's that is damaged
            layers = _layers(json.loads(path.read_bytes()))
            if _blob_name(layers["model"]) == blob.name:
                found.append(blob.with_name(_blob_name(layers["projector"])))
    return found


def _blob_name(digest: str) -> str:
    return digest.replace(":", "-")


def _layers(manifest: Any) -> dict[str, str]:
    """Digests, by the last word of the media type."""
    layers = {layer["mediaType"].rpartition(".")[2]: layer["digest"] for layer in manifest["layers"] or []}
    layers["config"] = manifest["config"]["digest"]
    if not all(re.fullmatch("sha256:[0-9a-f]{64}", digest) for digest in layers.values()):
        raise ValueError("a layer is not named by a sha256")
    return layers


def _imported(manifest: Any, read: Callable[[str], bytes]) -> OllamaValues:
    def text(digest: str) -> str:
        data = read(digest)
        if f"sha256:{hashlib.sha256(data).hexdigest()}" != digest:
            raise ValueError(f"the layer {digest[:19]} does not match its sha256")
        return data.decode()

    layers = _layers(manifest)
    found = {_FIELD_OF[kind]: text(digest) for kind, digest in layers.items() if kind in _FIELD_OF}
    if json.loads(text(layers["config"])).get("renderer"):  # Ollama's own code writes the prompt
        found.pop("template", None)
    parsed = {name: json.loads(found[name]) for name in ("params", "messages") if name in found}
    return OllamaValues.model_validate(found | parsed)
