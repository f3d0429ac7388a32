"""Prometheus metrics. Each server has its own registry."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from batching.engine.status import State, Status
from batching.metrics.request_log import RequestRecord
from batching.types.caller import current_caller

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_RATES = (1, 2.5, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
# By the field of a record that each one reads.
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of answered requests, cached ones included.",
    "cached_tokens": "Prompt tokens that came from the cache.",
    "completion_tokens": "Tokens in the replies of ended requests.",
}
_HISTOGRAMS = {
    "queued_s": ("queue_seconds", "Wait for the first step, a swap included.", _SECONDS),
    "first_token_s": ("first_token_seconds", "Time from arrival to the first token.", _SECONDS),
    "total_s": ("request_seconds", "Time from arrival to the end.", _SECONDS),
    "tokens_per_s": ("request_tokens_per_second", "A request's speed after its first token.", _RATES),
}


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("batching_requests", "Ended requests.", ["model", "outcome"], registry=registry)
        self._counters = {
            field: Counter(f"batching_{field}", meaning, ["model"], registry=registry)
            for field, meaning in _COUNTERS.items()
        }
        self._histograms = {
            field: Histogram(f"batching_{name}", meaning, ["model"], registry=registry, buckets=buckets)
            for field, (name, meaning, buckets) in _HISTOGRAMS.items()
        }

    def count(self, record: RequestRecord) -> None:
        model = record.model if record.known else ""  # or each invented name would be kept for ever
        self._requests.labels(model, record.outcome).inc()
        if record.first_token_s is not None:
            for field, counter in self._counters.items():
                counter.labels(model).inc(getattr(record, field))
        for field, histogram in self._histograms.items():
            if (value := getattr(record, field)) is not None:
                histogram.labels(model).observe(value)

    def render(self, status: Status) -> bytes:
        caller = current_caller()
        families = [*self._registry.collect(), *_EngineCollector(status).collect()]
        if not caller.is_admin:
            names = {"", *(model.name for model in status.seen_by(caller).models)}
            for family in families:
                family.samples = [each for each in family.samples if each.labels.get("model", "") in names]
        return generate_latest(_Collected(families))


class _Collected(list[Metric]):
    def collect(self) -> Iterable[Metric]:
        return self


class _EngineCollector(NamedTuple):
    status: Status

    def collect(self) -> Iterator[Metric]:
        status, models, devices = self.status, self.status.models, self.status.devices
        yield CounterMetricFamily("batching_generated_tokens", "Tokens, as they are sampled.", status.generated_tokens)
        yield CounterMetricFamily("batching_swaps", "Times that a model left the device to make room.", status.swaps)
        yield CounterMetricFamily("batching_preemptions", "Times that a request gave up its cache.", status.preemptions)
        yield _counter("launches", "Launches, as a graph's replay or kernel by kernel.", "how", status.launches)
        yield _counter("drafted_tokens", "Drafted tokens that were checked.", "fate", status.guesses)
        yield _gauge("stuck", "1 while a step takes far too long.", "", [(status.stuck,)])
        states = [(model.name, state, model.state == state) for model in models for state in get_args(State)]
        yield _gauge("model_state", "1 for the state that a model is in.", "model state", states)
        yield _gauge("requests_running", "Choices in the batch.", "model", [(m.name, m.running) for m in models])
        yield _gauge("requests_waiting", "Choices that wait.", "model", [(m.name, m.waiting) for m in models])
        shares = [(model.name, model.cache_in_use) for model in models]
        yield _gauge("cache_in_use_ratio", "Share of pages that running requests hold.", "model", shares)
        uses = [(d.label, use, getattr(d, f"{use}_bytes")) for d in devices for use in ("weight", "cache", "workspace")]
        yield _gauge("device_used_bytes", "Memory that models hold.", "device use", uses)
        yield _gauge("device_total_bytes", "A device's memory.", "device", [(d.label, d.total_bytes) for d in devices])
        host = [("asleep", status.asleep_bytes), ("prompt_cache", status.prompt_cache_bytes)]
        yield _gauge("host_used_bytes", "Host memory for sleeping models and the prompt cache.", "use", host)


def _counter(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"batching_{name}", meaning, labels=[label])
    for value, number in counts.items():
        family.add_metric([value], number)
    return family


def _gauge(name: str, meaning: str, labels: str, rows: Iterable[tuple[Any, ...]]) -> Metric:
    family = GaugeMetricFamily(f"batching_{name}", meaning, labels=labels.split())
    for *values, number in rows:
        family.add_metric(values, number)
    return family
