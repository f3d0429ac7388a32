"""The real server, on a thread of the test's process or as a process of its own."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai

from batching.engine.model_state import ModelState
from batching.registry.catalog import Catalog
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.server.service import Service, listen
from batching.settings import ModelSettings, ServerSettings
from tests.support.files import ROOT

PATIENCE_S = 300  # only a hang takes this long


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "this never came true"
        time.sleep(0.005)


def user(text):
    return [{"role": "user", "content": text}]


class Client:
    """A Client talks to a server over HTTP, and can look into the engine of one that runs in this process."""

    def __init__(self, url, model, engine=None):
        self.url, self.model, self.engine = url, model, engine
        self.http = httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False, limits=httpx.Limits())
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    @property
    def loop(self):
        return self.engine.loop

    @property
    def is_draining(self):
        """Whether some model has stopped admitting requests, for a swap, a sleep or an unload."""
        managed_models = list(self.engine.model_manager.managed_models.values())
        return any(each.state is ModelState.DRAINING for each in managed_models)

    @property
    def cores(self):
        return list(self.engine.model_manager.cores.values())

    @property
    def core(self):
        """The model that came last, if any is loaded."""
        return next(reversed(self.cores), None)

    @property
    def scheduler(self):
        return self.core.scheduler

    @property
    def queued_device_jobs(self):
        return self.engine.context.device.queued_jobs

    def post(self, route, **body):
        return self.http.post(f"/v1/{route}", content=json.dumps(body))

    def chat(self, text, **fields):
        fields = {"model": self.model, "temperature": 0} | fields
        return self.openai.chat.completions.create(messages=user(text) if isinstance(text, str) else text, **fields)

    def say(self, text, **fields):
        return self.chat(text, **fields).choices[0].message.content

    def complete(self, prompt, **fields):
        return self.openai.completions.create(prompt=prompt, **{"model": self.model, "temperature": 0} | fields)


@contextmanager
def serve(model=None, *, backend=None, registry=None, wait=True, clock=None, **settings):
    own = {name: settings.pop(name) for name in list(settings) if name in ServerSettings.model_fields}
    if backend:  # such tests count steps, and drafts follow timings
        own.setdefault("speculation", "off")
    server_settings = ServerSettings(model=model and str(model), port=0, **own)
    # Tests give tiny models long contexts. None restores a default.
    flags = ModelSettings(**{"cache_tokens": 8192, "allow_untrained_context": True} | settings)
    with tempfile.TemporaryDirectory() as folder:
        catalog = Catalog(registry or Path(folder, "registry.json"), flags, server_settings.model)
        service = Service(catalog, backend or TorchBackend(Device()), server_settings, listen(server_settings))
        if clock:
            service.engine.context.clock = clock
        thread = threading.Thread(target=service.run)
        thread.start()
        client = Client(service.url, catalog.first_name, service.engine)
        client.stop = service.stop
        try:
            if wait:
                wait_until(lambda: service.ready.is_set() or not thread.is_alive())
                assert thread.is_alive(), "the server did not start"
            yield client
        finally:
            client.http.close()
            client.openai.close()
            service.stop()
            thread.join()


def run_script(script, *arguments, **options):
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


@contextmanager
def server_process(*arguments, command=(sys.executable, ROOT / "server.py"), **options):
    full = [*command, "--port", "0", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(full, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            ready = re.fullmatch(r"Ready at (\S+)\n", process.stdout.readline())
            assert ready, "the server did not start"
            client = Client(ready[1], None)
            client.process, client.hint = process, process.stdout.readline().strip()
            client.model = next((model.id for model in client.openai.models.list()), None)
            yield client
        finally:
            process.kill()
