"""Who gets in. These wrap the whole application, so a new route is guarded without a word."""

import base64
import ipaddress
import re
from collections.abc import Iterator
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batching.api.error_response import refusal
from batching.api.key_file import Keyring
from batching.errors import Forbidden
from batching.settings import ServerSettings
from batching.types.caller import Caller, acting_as

_OPEN_PATHS = re.compile(r"/|/health|/static/.*")
_STRANGER = Caller("(no key)", is_admin=False, models=frozenset())
_KEY_PROTOCOL = "bearer."  # a browser can give a websocket no header but its subprotocols
_NO_KEY = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
NOT_OPEN = (
    "Without a key, everyone who reaches this address would be an admin. Set BATCHING_API_KEY, or give --key-file. "
    "To let everyone in, give --no-auth."
)


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def requiring_keys(app: ASGIApp, keyring: Keyring) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
            return

        def identify() -> Caller | None:
            return next(filter(None, map(keyring.holder, _offered_keys(scope))), None)

        async def send_unless_revoked(message: Message) -> None:
            is_revoked = message["type"] == "websocket.send" and identify() != caller
            await send({"type": "websocket.close", "code": 1008} if is_revoked else message)

        caller = identify()
        if not (caller or (scope["type"] == "http" and _OPEN_PATHS.fullmatch(scope["path"]))):
            error = HTTPException(401, _NO_KEY, {"WWW-Authenticate": 'Bearer realm="batching"'})
            await refusal(scope, error)(scope, receive, send)
            return
        with acting_as(caller or _STRANGER):
            await app(scope, receive, send_unless_revoked if scope["type"] == "websocket" else send)

    return guard


def _offered_keys(scope: Scope) -> Iterator[str]:
    """Some clients fill one header with a placeholder, so each is tried."""
    headers = Headers(scope=scope)
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield credentials.strip()
    if key := headers.get("x-api-key"):
        yield key.strip()
    for protocol in scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_PROTOCOL):
            with suppress(ValueError):
                yield base64.urlsafe_b64decode(protocol.removeprefix(_KEY_PROTOCOL) + "==").decode()


def refusing_other_sites(app: ASGIApp, settings: ServerSettings, on_loopback: bool) -> ASGIApp:
    """Without keys, any page in the user's browser could use the server: directly, or by pointing its name here."""
    names = {"localhost", "host.docker.internal", *map(_host_name, (settings.host, *settings.allow_host))}

    def is_ours(name: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))  # no site can point an address elsewhere
        return name in names or name.endswith(".localhost")

    def problem(scope: Scope) -> str | None:
        # Under Ray, only a request tells where the server listens.
        if not settings.no_auth and scope.get("server") and not is_loopback(scope["server"][0]):
            return NOT_OPEN
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if on_loopback and not is_ours(name := _host_name(host)):
            return f"This server does not answer to the name {name!r}. Allow it with --allow-host, or set --api-key."
        if origin and origin.partition("://")[2] != host and not {"*", origin} & set(settings.cors):
            return f"Pages from {origin} may not use this server. Allow them with --cors {origin}."
        return None

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
            return
        found = problem(scope)
        with acting_as(Caller()):
            await (refusal(scope, Forbidden(found)) if found else app)(scope, receive, send)

    return guard


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host.lower()).strip("[]").removesuffix(".")
