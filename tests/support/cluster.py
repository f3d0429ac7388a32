"""A local Ray cluster that contacts only loopback, with the repository's config file run on it."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from tests.support.files import ROOT
from tests.support.server import PATIENCE_S

# Without all of these, the file in HOME and the dashboard turned off, Ray asks clouds' metadata addresses.
CONFINED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
PATIENT = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "240",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}
# It stays until its input closes, and answers each line with the engine's and the trainer's processes.
HEAD = """
import json, sys, ray
from ray import serve
from ray.serve.context import _get_global_client
cluster = ray.init(
    address="local", include_dashboard=False, num_cpus=8, num_gpus=0, object_store_memory=100 << 20,
    _temp_dir=sys.argv[1], log_to_driver=False,
)
print(cluster.address_info["gcs_address"], flush=True)
for _ in sys.stdin:
    deployments = _get_global_client().get_serve_details()["applications"]["batching"]["deployments"]
    running = {n: [r["pid"] for r in d["replicas"] if r["state"] == "RUNNING"] for n, d in deployments.items()}
    print(json.dumps(running), flush=True)
ray.shutdown()
"""


class Cluster:
    def __init__(self, folder, address, head, environment):
        assert address.startswith("127.0.0.1:")
        self._folder, self._address, self._head, self._environment = folder, address, head, environment
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        self.config["http_options"]["port"] = port
        [application] = self.config["applications"]
        self.args, self.deployments = application["args"], {each["name"]: each for each in application["deployments"]}
        for name in ("engine", "trainer"):
            self.deployments[name]["ray_actor_options"]["num_gpus"] = 0

    def deploy(self):
        (path := self._folder / "cluster.yaml").write_text(yaml.safe_dump(self.config))
        command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address", self._address, path]
        subprocess.run(command, env=self._environment, cwd=ROOT, check=True, timeout=PATIENCE_S)

    def running(self, deployment):
        """The ids of its replicas' processes."""
        print(file=self._head.stdin, flush=True)
        return yaml.safe_load(self._head.stdout.readline())[deployment]

    @property
    def log(self):
        return "".join(path.read_text() for path in self._folder.glob("session_latest/logs/worker-*.err"))


@contextmanager
def local_cluster(loopback_url):
    """`loopback_url` stands in for Hugging Face, and for Ray's collector of statistics."""
    for _ in range(4):  # Ray gives a node 30 s to start, whatever else the machine is doing
        with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home, _head(home, loopback_url) as started:
            if address := started[0].stdout.readline().strip():
                cluster = Cluster(Path(home), address, *started)
                try:
                    yield cluster
                finally:
                    print(cluster.log)
                return
    raise AssertionError("Ray did not start")


@contextmanager
def _head(home, loopback_url):
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "HF_"))}
    own = {"HOME": home, "HF_HOME": f"{home}/hf", "PYTHONPATH": str(ROOT), "HF_ENDPOINT": loopback_url}
    environment = inherited | CONFINED | PATIENT | own | {"RAY_USAGE_STATS_REPORT_URL": loopback_url}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", HEAD, home]
    with subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True, **pipes) as head:
        try:
            yield head, environment
        finally:
            ours = []  # by session, since Ray's workers leave their process group and may outlive their parent
            for process in psutil.process_iter():
                with suppress(ProcessLookupError, psutil.NoSuchProcess):
                    if os.getsid(process.pid) == head.pid:
                        process.kill()
                        ours.append(process)
            psutil.wait_procs(ours, timeout=5)
