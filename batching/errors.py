"""What can go wrong, in the user's terms. The API and the commands each translate these once."""

import re
from typing import Any


class BatchingError(Exception):
    """A BatchingError is a failure whose message names the cause, and the fix where there is one."""

    def __reduce__(self) -> tuple[Any, ...]:
        """By default, unpickling would give the message to a constructor that may take something else."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class InvalidRequest(BatchingError):
    """The request is wrong, and sending it again would not help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflow(InvalidRequest):
    """The prompt does not fit the model's context."""

    def __init__(self, prompt_tokens: int, context_tokens: int, remark: str = "") -> None:
        # Agents recognize an overflow by the first words.
        super().__init__(
            f"This model's maximum context length is {context_tokens} tokens. However, the prompt has "
            f"{prompt_tokens} tokens{remark}. Shorten the prompt."
        )
        self.prompt_tokens, self.context_tokens = prompt_tokens, context_tokens

    @classmethod
    def check(cls, prompt_tokens: int, context_tokens: int) -> None:
        if prompt_tokens >= context_tokens:
            raise cls(prompt_tokens, context_tokens, ", and the reply needs at least one")


class UnknownPreviousResponse(InvalidRequest):
    """The request goes on from a response that is not stored for its caller."""


class Forbidden(BatchingError):
    """The caller's key does not allow this."""


class QueueFull(BatchingError):
    """The tenant holds all that it may at once, so a later try may work."""


class NotFound(BatchingError):
    """No file, job or stored response has that id."""


class UnknownModel(BatchingError):
    """No model has that name, or the caller may not use it."""


class ModelError(BatchingError):
    """A model cannot be read, loaded or run."""


class NotDeterministic(ModelError):
    """A model was to be loaded with --deterministic, and its replies would depend on what else runs."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"--deterministic cannot be met, as {cause}.")


class DeviceError(BatchingError):
    """A device is missing, or cannot be used as asked."""


class RegistryError(BatchingError):
    """The registry or the key file is wrong, or cannot be changed as asked."""


class Unloaded(BatchingError):
    """The request was still waiting when the model was unloaded."""


class SwapTimeout(BatchingError):
    """The request waited for its model for longer than --swap-timeout."""


class TimedOut(BatchingError):
    """The request got nothing for longer than --timeout."""


class Unavailable(BatchingError):
    """The server is about to end."""


class DeviceLost(Unavailable):
    """A device has failed in a way that only a restart mends."""


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA, cuBLAS, Triton and torch's allocators share no class for it."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|ALLOC_FAILED|CPUAllocator", str(error)))


def is_transient(error: BaseException | None) -> bool:
    """Whether the system caused it, as when file descriptors run out, so that the same files may read well later."""
    while error is not None:
        if isinstance(error, OSError | MemoryError):
            return True
        error = error.__context__
    return False
