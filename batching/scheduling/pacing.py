"""How many tokens a step may hold without making running streams stutter."""

_TARGET_STEP_S = 0.045
_QUANTUM_TOKENS = 64  # budgets are multiples of this, as the sizes of graphs are


class Pacer:
    def __init__(self) -> None:
        self._tokens_per_s = 4 * _QUANTUM_TOKENS / _TARGET_STEP_S

    def observe(self, tokens: int, elapsed_s: float) -> None:
        # A small step is bound by reading the weights, and says little about a large one.
        if tokens >= _QUANTUM_TOKENS and elapsed_s > 0:
            self._tokens_per_s += (tokens / elapsed_s - self._tokens_per_s) / 2

    def budget_tokens(self, streams: int) -> int:
        """However slow the device, prompts get something beside the streams."""
        wanted = max(int(self._tokens_per_s * _TARGET_STEP_S), streams + _QUANTUM_TOKENS * 3 // 2)
        return wanted // _QUANTUM_TOKENS * _QUANTUM_TOKENS
