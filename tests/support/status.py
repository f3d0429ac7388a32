import json
import time

from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.files import TINY, register
from tests.support.server import PATIENCE_S

NAME = TINY.name


def registry_of(folder, *names):
    """Each has its own context, so that none shares another's load."""
    for place, name in enumerate(names):
        entry = Entry(model_dir=TINY, settings=ModelSettings(max_seq_len=2048 - 16 * place))
        register(folder / "registry.json", name, entry)
    return folder / "registry.json"


def listen(server, **options):
    return connect(server.url.replace("http", "ws", 1) + "/ws/status", proxy=None, **options)


def message_where(server, condition):
    deadline = time.monotonic() + PATIENCE_S
    with listen(server, max_queue=None) as socket:
        while True:
            message = json.loads(socket.recv(PATIENCE_S))
            if condition(message):
                return message
            assert time.monotonic() < deadline, message


def records(server, count):
    """Oldest first."""
    return message_where(server, lambda message: len(message["requests"]) >= count)["requests"][::-1]


def metrics(server):
    """By name and then label values, in the order of the labels' names."""
    return {
        (sample.name.removeprefix("batching_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for sample in family.samples
    }


LOOPING = {"logit_bias": {70: 100}}


def timestamped(time):
    """A chat whose long system prompt starts with this time."""
    rules = " ".join(f"Rule {number} is to count to {number * 7}." for number in range(20))
    return [{"role": "system", "content": f"It is {time} now. {rules}"}, {"role": "user", "content": "Hi"}]
