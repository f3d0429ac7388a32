"""create_model.py in this process, and Ollama's layout for stand-ins."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from batching.cli.create_model import main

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
