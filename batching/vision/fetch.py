"""The bytes that a request's URL names, within limits of size, time and place."""

import asyncio
import base64
import binascii
import ipaddress
import socket
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import httpx

from batching import __version__
from batching.budget import Claim
from batching.errors import InvalidRequest
from batching.settings import ServerSettings

TIMEOUT_S = 15.0
_CONNECT_S, _MOST_REDIRECTS = 5, 5
_LOCAL = "The server allows that only with --image-urls local."
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_certificates = cache(httpx.create_ssl_context)


async def fetch(url: str, settings: ServerSettings, memory: Claim) -> bytes:
    """The caller gives the file's size back to `memory` when it is done with the file."""
    scheme, most_bytes = url[:8].partition(":")[0].lower(), int(settings.max_image_size * 2**20)
    allow_local = settings.image_urls == "local"
    if scheme == "data":
        data = await asyncio.to_thread(_inline, url)
        memory.take(len(data))
    elif settings.image_urls == "off":
        raise InvalidRequest("the server fetches none (--image-urls off). Send it as a data URL.")
    elif scheme == "file":
        data = await asyncio.to_thread(_read, url, allow_local, most_bytes)
        memory.take(len(data))
    elif scheme in ("http", "https"):
        data = await _download(url, allow_local, most_bytes, memory)
    else:
        raise InvalidRequest("its URL must start with data:, http:, https: or file:.")
    if len(data) > most_bytes:
        raise InvalidRequest(f"it is larger than {settings.max_image_size:g} MiB (--max-image-size).")
    return data


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # Some stand for an IPv4 address.
        carried = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if ip.is_site_local:
            return False
        ip = carried or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def _inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequest("a data URL must have the form data:image/png;base64,DATA.")
    try:  # clients also wrap lines, escape, leave out the padding, and use the alphabet for URLs
        return base64.b64decode(unquote(payload) + "==", altchars=b"-_")
    except (binascii.Error, ValueError) as error:
        raise InvalidRequest(f"its base64 is damaged ({error}).") from None


def _read(url: str, allow_local: bool, most_bytes: int) -> bytes:
    if not allow_local:
        raise InvalidRequest(f"it names a file. {_LOCAL}")
    try:
        if not (path := Path(url2pathname(urlsplit(url).path))).is_file():  # a pipe would block
            raise InvalidRequest(f"{path} is not a file.")
        with path.open("rb") as file:
            return file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"it cannot be read ({error}).") from None


async def _download(url: str, allow_local: bool, most_bytes: int, memory: Claim) -> bytes:
    try:
        async with asyncio.timeout(TIMEOUT_S):  # httpx's own limits start anew with each byte
            return await _follow(httpx.URL(url), allow_local, most_bytes, memory)
    except TimeoutError:
        raise InvalidRequest(f"its download took more than {TIMEOUT_S:g} seconds.") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"its download failed ({str(error) or type(error).__name__}).") from None


async def _follow(url: httpx.URL, allow_local: bool, most_bytes: int, memory: Claim) -> bytes:
    # No proxy, which would look the name up again. No connection is kept, as its certificate was for one name only.
    limits, timeout = httpx.Limits(max_keepalive_connections=0), httpx.Timeout(None, connect=_CONNECT_S)
    transport = httpx.AsyncHTTPTransport(await asyncio.to_thread(_certificates), limits=limits)
    async with httpx.AsyncClient(transport=transport, timeout=timeout, trust_env=False) as client:
        for _ in range(_MOST_REDIRECTS + 1):
            response = await _get(client, url, allow_local)
            try:
                if not response.has_redirect_location:
                    return await _body(response, most_bytes, memory)
            finally:
                await response.aclose()
            url = url.join(response.headers["location"])
    raise InvalidRequest(f"it is redirected more than {_MOST_REDIRECTS} times.")


async def _get(client: httpx.AsyncClient, url: httpx.URL, allow_local: bool) -> httpx.Response:
    """Connects to the very addresses that were checked."""
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequest("it leads to a URL that is not http or https, or has no host.")
    host = url.raw_host.decode()
    # uvloop's own look-ups share four threads among all tenants.
    found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    *others, last = addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
    if not (allow_local or all(map(is_public, addresses))):
        raise InvalidRequest(f"{url.host} is a private address. {_LOCAL}")
    headers = {"Host": url.netloc.decode(), "User-Agent": f"batching/{__version__}", "Accept-Encoding": "identity"}

    async def ask(address: str) -> httpx.Response:
        target = url.copy_with(host=address)
        return await client.send(
            httpx.Request("GET", target, headers=headers, extensions={"sni_hostname": host}), stream=True
        )

    for address in others:
        try:
            return await ask(address)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await ask(last)


async def _body(response: httpx.Response, most_bytes: int, memory: Claim) -> bytes:
    if not response.is_success:
        raise InvalidRequest(f"its server answered with status {response.status_code}.")
    data = bytearray()
    async for chunk in response.aiter_raw():  # raw, since a little compressed data can be a lot
        memory.take(len(chunk))
        data += chunk
        if len(data) > most_bytes:
            break
    return bytes(data)
