"""The ways in which a draining model sends requests back to the swap queue, so that it becomes idle sooner."""

import logging

from batching.engine.commands import Waiter
from batching.engine.core import EngineCore

log = logging.getLogger(__name__)


def requeue_unstarted(core: EngineCore) -> None:
    """Requeue the requests whose prefill has not begun. Some always get to begin, or two models could swap for ever."""
    if not core.has_stepped:
        return
    unstarted: list[Waiter] = [
        core.collectors[sequence] for sequence in core.scheduler.waiting if sequence.cached_tokens is None
    ]
    for waiter in [*unstarted, *core.lora_slots.waiting]:
        core.requeue(waiter)


def preempt_background(core: EngineCore) -> None:
    """Only replies that have grown since the last swap, so that each finishes however often the models swap."""
    for collector, sequence in list(core.sequences.items()):
        tokens_before = collector.interrupted.tokens if collector.interrupted else collector.request.prompt
        if collector.request.priority and len(sequence.tokens) > len(tokens_before):
            core.preempt(collector)


def pause_overdue(core: EngineCore, now: float, grace_s: float) -> bool:
    """Preempt all requests once the grace period is over, and say whether it did.

    Recomputing what an earlier pause lost does not count against the period, so every turn gains tokens.
    """
    if core.grace_began is None or _is_recomputing(core):
        core.grace_began = now
    if now - core.grace_began < grace_s or not core.waiters:
        return False
    log.info("Pausing %d replies that outlasted --swap-grace. They go on later.", len(core.waiters))
    for waiter in core.waiters:
        core.preempt(waiter)
    return True


def _is_recomputing(core: EngineCore) -> bool:
    running = core.scheduler.running
    if not running:
        return True
    return any(sequence.computed_tokens <= core.collectors[sequence].computed_before for sequence in running)
