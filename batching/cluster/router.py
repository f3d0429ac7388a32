"""`Affinity`, as Ray's router. Ray copies this module by value, so it must hold no state of its own."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from batching.cluster import reports
from batching.cluster.affinity import Affinity

# Ray passes over a replica that takes 0.1 s to tell its load, and doubles that with each try.
_TRIES_OF_BEST = 4


class AffinityRouter(RequestRouter):
    """An AffinityRouter picks the engine's replica for each call, whose first argument must be a Request."""

    def initialize_state(self, **options: Any) -> None:
        self._affinity = Affinity(**options)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        reports.REPORTS.update(_reports_by_id(replicas))
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if not pending_request:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray would spin while all are full
        replica_by_id = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        report_by_id = _reports_by_id(candidate_replicas)
        load_by_id = {}
        for unique_id, replica in replica_by_id.items():
            queue_length = self.replica_queue_len_cache.get(replica.replica_id)
            load_by_id[unique_id] = report_by_id[unique_id].requests if queue_length is None else queue_length
        ranked_ids = self._affinity.rank(pending_request.args[0], report_by_id, load_by_id)
        tiers = [[replica_by_id[unique_id]] for unique_id in ranked_ids]
        return tiers[:1] * _TRIES_OF_BEST + tiers[1:]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.record(pending_request.args[0], replica_id.unique_id)


def _reports_by_id(replicas: list[RunningReplica]) -> dict[str, reports.Report]:
    return {
        replica.replica_id.unique_id: replica.routing_stats.get("report") or reports.Report() for replica in replicas
    }
