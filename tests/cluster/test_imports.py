"""Only the cluster needs Ray, and its ingress needs no torch."""

import subprocess
import sys

from tests.support.files import ANSWERS, COUNT, ROOT, TINY
from tests.support.server import server_process

WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from batching.cli.server import main; main()"


def test_the_core_runs_without_ray():
    with server_process("--model", TINY, command=(sys.executable, "-c", WITHOUT_RAY)) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]


def test_the_ingress_starts_without_torch():
    check = "import sys, batching.cluster.app; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
