"""Prometheus metrics. Each server has its own registry."""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from batching.engine.status import ReportedState, Status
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
    """A Metrics counts the requests that have ended, and renders them with the engine's status for Prometheus."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = CollectorRegistry()
        self._registry = registry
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
            value = getattr(record, field)
            if value is not None:
                histogram.labels(model).observe(value)

    def render(self, status: Status) -> bytes:
        caller = current_caller()
        families = [*self._registry.collect(), *_engine_metrics(status)]
        if not caller.is_admin:
            visible = {"", *(model.name for model in status.seen_by(caller).models)}
            for family in families:
                family.samples = [sample for sample in family.samples if sample.labels.get("model", "") in visible]
        return generate_latest(_Collected(families))


class _Collected(list[Metric]):
    """A _Collected is a list of metrics that `generate_latest` takes for a registry."""

    def collect(self) -> Iterable[Metric]:
        return self


def _engine_metrics(status: Status) -> Iterator[Metric]:
    yield CounterMetricFamily("batching_generated_tokens", "Tokens, as they are sampled.", status.generated_tokens)
    yield CounterMetricFamily("batching_swaps", "Times that a model left the device to make room.", status.swaps)
    yield CounterMetricFamily("batching_preemptions", "Times that a request gave up its cache.", status.preemptions)
    yield _counter("launches", "Launches, as a graph's replay or kernel by kernel.", "how", status.launches)
    yield _counter("drafted_tokens", "Drafted tokens that were checked.", "fate", status.draft_tokens)
    yield GaugeMetricFamily("batching_stuck", "1 while a step takes far too long.", status.stuck)
    yield from _model_metrics(status)
    yield from _expert_metrics(status)
    yield from _memory_metrics(status)


def _model_metrics(status: Status) -> list[Metric]:
    states = _gauge("model_state", "1 for the state that a model is in.", "model", "state")
    running = _gauge("requests_running", "Choices in the batch.", "model")
    waiting = _gauge("requests_waiting", "Choices that wait.", "model")
    cache_usage = _gauge("cache_in_use_ratio", "Share of pages that running requests hold.", "model")
    for model in status.models:
        for state in get_args(ReportedState):
            states.add_metric([model.name, state], model.state == state)
        running.add_metric([model.name], model.running)
        waiting.add_metric([model.name], model.waiting)
        cache_usage.add_metric([model.name], model.cache_in_use)
    return [states, running, waiting, cache_usage]


def _expert_metrics(status: Status) -> list[Metric]:
    """Of the models whose routed experts stay in host memory."""
    meaning = "Experts that steps needed, by where they came from."
    uses = CounterMetricFamily("batching_expert_uses", meaning, labels=["model", "how"])
    hit_rate = _gauge("expert_cache_hit_ratio", "Share of those that were cached, since the load.", "model")
    sizes = _gauge("expert_bytes", "Routed experts in host memory, and their cache on the GPUs.", "model", "place")
    for model in status.models:
        if experts := model.experts:
            for how, count in experts.uses.items():
                uses.add_metric([model.name, how], count)
            if experts.hit_rate is not None:
                hit_rate.add_metric([model.name], experts.hit_rate)
            sizes.add_metric([model.name, "host"], experts.host_bytes)
            sizes.add_metric([model.name, "gpu"], experts.cache_bytes)
    return [uses, hit_rate, sizes]


def _memory_metrics(status: Status) -> list[Metric]:
    used = _gauge("device_used_bytes", "Memory that models hold.", "device", "use")
    total = _gauge("device_total_bytes", "A device's memory.", "device")
    for device in status.devices:
        used.add_metric([device.label, "weight"], device.weight_bytes)
        used.add_metric([device.label, "cache"], device.cache_bytes)
        used.add_metric([device.label, "workspace"], device.workspace_bytes)
        total.add_metric([device.label], device.total_bytes)
    host = _gauge("host_used_bytes", "Host memory for sleeping models, experts and the prompt cache.", "use")
    host.add_metric(["asleep"], status.asleep_bytes)
    host.add_metric(["experts"], status.host_expert_bytes)
    host.add_metric(["prompt_cache"], status.prompt_cache_bytes)
    return [used, total, host]


def _counter(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"batching_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"batching_{name}", meaning, labels=labels)
