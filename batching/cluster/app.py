"""What cluster.yaml names: three deployments, and the defaults that the file may override."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from batching.cluster.args import Setup
from batching.cluster.ingress import Ingress
from batching.cluster.replica import Replica, Trainer


def build(arguments: dict[str, Any]) -> serve.Application:
    setup = Setup.read(arguments)
    shared: dict[str, Any] = {
        "max_ongoing_requests": setup.settings.max_queue,  # Ray's 5 would cap the batch, and hide the queue from it
        "graceful_shutdown_timeout_s": 600,
        "logging_config": {"enable_access_log": False},
    }
    routing: dict[str, Any] = {
        "request_router_class": "batching.cluster.router.Router",
        "request_router_kwargs": {"spill_margin": setup.spill_margin},
        "request_routing_stats_period_s": 1,
    }
    engines = serve.deployment(Replica, name="engine", request_router_config=RequestRouterConfig(**routing), **shared)
    on_demand = {"min_replicas": 0, "max_replicas": 1}
    trainer = serve.deployment(Trainer, name="trainer", autoscaling_config=on_demand, **shared)
    ingress = serve.deployment(serve.ingress()(Ingress), name="api", user_config={"models": []}, **shared)
    application: serve.Application = ingress.bind(setup, engines.bind(setup), trainer.bind(setup))
    return application
