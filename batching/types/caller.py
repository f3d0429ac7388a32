"""Who asks. A request's tasks and threads inherit its caller, so no route can forget to pass it on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from batching.errors import Forbidden


@dataclass(frozen=True, slots=True)
class Caller:
    """A Caller is who sent a request.

    The default stands for the server itself, the holder of --api-key, and anyone where no keys are set.
    """

    tenant: str = ""
    is_admin: bool = True
    models: frozenset[str] | None = None  # None is all

    def may_see(self, owner: str) -> bool:
        """Of a tenant's requests, files, jobs and models."""
        return self.is_admin or owner == self.tenant

    def may_use(self, model: str, owner: str | None) -> bool:
        if owner is None:
            return self.models is None or model in self.models
        return self.may_see(owner)


_SERVER = Caller()
_CURRENT = ContextVar[Caller | None]("caller", default=None)


def current_caller() -> Caller:
    return _CURRENT.get() or _SERVER


def asking_tenant() -> str | None:
    """None outside a request."""
    caller = _CURRENT.get()
    return caller.tenant if caller else None


def require_admin(what: str) -> None:
    if not current_caller().is_admin:
        raise Forbidden(f"Only an admin's key may {what}.")


@contextmanager
def acting_as(caller: Caller) -> Iterator[None]:
    token = _CURRENT.set(caller)
    try:
        yield
    finally:
        _CURRENT.reset(token)
