"""The token budget of chunked prefill: how many tokens a step may hold without making its decodes stutter."""

_TARGET_STEP_S = 0.045
_QUANTUM_TOKENS = 64  # budgets are multiples of this, as the sizes of graphs are


class TokenBudget:
    """A TokenBudget follows the device's measured speed, so that a step takes about the target time."""

    def __init__(self) -> None:
        self._tokens_per_s = 4 * _QUANTUM_TOKENS / _TARGET_STEP_S

    def observe(self, tokens: int, elapsed_s: float) -> None:
        # A small step is bound by reading the weights, and says little about a large one.
        if tokens >= _QUANTUM_TOKENS and elapsed_s > 0:
            self._tokens_per_s += (tokens / elapsed_s - self._tokens_per_s) / 2

    def step_tokens(self, decodes: int) -> int:
        """However slow the device, prefill gets something beside the decodes."""
        affordable = int(self._tokens_per_s * _TARGET_STEP_S)
        minimum = decodes + _QUANTUM_TOKENS * 3 // 2
        return max(affordable, minimum) // _QUANTUM_TOKENS * _QUANTUM_TOKENS
