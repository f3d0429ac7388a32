"""What cluster.yaml names: three deployments, and the defaults that the file may override."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from batching.cluster.args import ClusterArgs
from batching.cluster.ingress import Ingress
from batching.cluster.replica import EngineReplica, TrainerReplica


def build(arguments: dict[str, Any]) -> serve.Application:
    args = ClusterArgs.parse(arguments)
    common: dict[str, Any] = {
        "max_ongoing_requests": args.settings.max_queue,  # Ray's 5 would cap the batch, and hide the queue from it
        "graceful_shutdown_timeout_s": 600,
        "logging_config": {"enable_access_log": False},
    }
    routing: dict[str, Any] = {
        "request_router_class": "batching.cluster.router.AffinityRouter",
        "request_router_kwargs": {"spill_margin": args.spill_margin},
        "request_routing_stats_period_s": 1,
    }
    router_config = RequestRouterConfig(**routing)
    engines = serve.deployment(EngineReplica, name="engine", request_router_config=router_config, **common)
    on_demand = {"min_replicas": 0, "max_replicas": 1}
    trainer = serve.deployment(TrainerReplica, name="trainer", autoscaling_config=on_demand, **common)
    ingress = serve.deployment(serve.ingress()(Ingress), name="api", user_config={"models": []}, **common)
    application: serve.Application = ingress.bind(args, engines.bind(args), trainer.bind(args))
    return application
