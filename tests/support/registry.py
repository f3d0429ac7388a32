"""create_model.py in this process, Ollama's layout for stand-ins, and files to register."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import numpy as np
from safetensors.numpy import save_file

from batching.cli.create_model import main
from tests.support.files import TINY

GO_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


class Command:
    def __init__(self, registry, capsys):
        self.registry, self._capsys = registry, capsys

    def __call__(self, *arguments, ollama=None):
        """What it prints. Only a stand-in is ever asked in place of Ollama's registry."""
        asking = ["--ollama-registry", ollama] if ollama else ["--no-ollama"]
        main(["--registry", str(self.registry), "--device", "cpu", *asking, *map(str, arguments)])
        return self._capsys.readouterr().out

    @property
    def stored(self):
        return json.loads(self.registry.read_bytes())["models"] if self.registry.exists() else {}


def ollama_model(config=None, **layers):
    """A manifest, and its blobs by digest."""
    blobs = {}

    def layer(media_type, value):
        data = value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
        blobs[digest := f"sha256:{hashlib.sha256(data).hexdigest()}"] = data
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "config": layer("application/vnd.docker.container.image.v1+json", config or {"model_format": "gguf"}),
        "layers": [layer(f"application/vnd.ollama.image.{kind}", value) for kind, value in layers.items()],
    }
    return json.dumps(manifest).encode(), blobs


@contextmanager
def on_loopback(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def small_adapter(folder):
    """For the tiny model, without the seconds that importing PEFT takes."""
    config = json.loads((TINY / "config.json").read_bytes())
    stem, width = "base_model.model.model.layers.0.mlp.up_proj", config["hidden_size"]
    shapes = {"A": (2, width), "B": (config["intermediate_size"], 2)}
    folder.mkdir(parents=True)
    tensors = {f"{stem}.lora_{half}.weight": np.full(shape, 0.01, np.float32) for half, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"layers_to_transform": [0]}')
    return folder


def trained_adapter(home, tenant, job_id="ftjob-1"):
    """As a tenant's job leaves it."""
    folder = small_adapter(home / "finetune" / "jobs" / job_id / "step-1")
    (folder.parent / "job.json").write_text(json.dumps({"tenant": tenant}))
    return folder


def write_registry(path, models):
    path.write_text(json.dumps({"version": 1, "models": models}, default=str))
    return path


def overwrite_in_place(path, edit):
    """With the same size and inode, and the dates put back, as `cp -p` leaves a file."""
    before = path.stat()
    with path.open("r+b") as file:
        contents = bytearray(file.read())
        edit(contents)
        file.seek(0)
        file.write(contents)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock has not ticked yet
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def negate(name, numbers=slice(None)):
    """An edit of a safetensors file, to one of its 16-bit tensors."""

    def edit(contents):
        data_start = 8 + int.from_bytes(contents[:8], "little")
        start, end = json.loads(contents[8:data_start])[name]["data_offsets"]
        np.frombuffer(contents, np.uint16, (end - start) // 2, data_start + start)[numbers] ^= 0x8000

    return edit
