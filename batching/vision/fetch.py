"""Fetches an image's file by its URL, within limits on size, time and address (against SSRF).

Errors are phrased to follow the image's name.
"""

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
_CONNECT_TIMEOUT_S = 5
_MAX_REDIRECTS = 5
_LOCAL_HINT = "The server allows that only with --image-urls local."
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_ssl_context = cache(httpx.create_ssl_context)


async def fetch(url: str, settings: ServerSettings, memory: Claim) -> bytes:
    """The caller gives the file's size back to `memory` when it is done with the file."""
    scheme = url[:8].partition(":")[0].lower()  # a data URL is too long to copy
    max_bytes = int(settings.max_image_size * 2**20)
    allow_local = settings.image_urls == "local"
    if scheme == "data":
        data = await asyncio.to_thread(_decode_data_url, url)
        memory.take(len(data))
    elif settings.image_urls == "off":
        raise InvalidRequest("the server fetches none (--image-urls off). Send it as a data URL.")
    elif scheme == "file":
        data = await asyncio.to_thread(_read_file_url, url, allow_local, max_bytes)
        memory.take(len(data))
    elif scheme in ("http", "https"):
        data = await _download(url, allow_local, max_bytes, memory)
    else:
        raise InvalidRequest("its URL must start with data:, http:, https: or file:.")
    if len(data) > max_bytes:
        raise InvalidRequest(f"it is larger than {settings.max_image_size:g} MiB (--max-image-size).")
    return data


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        ip = _embedded_ipv4(ip) or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def _embedded_ipv4(ip: ipaddress.IPv6Address) -> ipaddress.IPv4Address | None:
    """The IPv4 address that this one stands for, if any."""
    if ip in _NAT64:
        return ipaddress.IPv4Address(ip.packed[-4:])
    return ip.ipv4_mapped or ip.sixtofour


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequest("a data URL must have the form data:image/png;base64,DATA.")
    try:  # clients also wrap lines, escape, leave out the padding, and use the alphabet for URLs
        return base64.b64decode(unquote(payload) + "==", altchars=b"-_")
    except (binascii.Error, ValueError) as error:
        raise InvalidRequest(f"its base64 is damaged ({error}).") from None


def _read_file_url(url: str, allow_local: bool, max_bytes: int) -> bytes:
    """Reads one byte more than `max_bytes` of a file that is too large."""
    if not allow_local:
        raise InvalidRequest(f"it names a file. {_LOCAL_HINT}")
    try:
        path = Path(url2pathname(urlsplit(url).path))
        if not path.is_file():  # a pipe would block
            raise InvalidRequest(f"{path} is not a file.")
        with path.open("rb") as file:
            return file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"it cannot be read ({error}).") from None


async def _download(url: str, allow_local: bool, max_bytes: int, memory: Claim) -> bytes:
    try:
        async with asyncio.timeout(TIMEOUT_S):  # httpx's own limits start anew with each byte
            return await _follow_redirects(httpx.URL(url), allow_local, max_bytes, memory)
    except TimeoutError:
        raise InvalidRequest(f"its download took more than {TIMEOUT_S:g} seconds.") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"its download failed ({str(error) or type(error).__name__}).") from None


async def _follow_redirects(url: httpx.URL, allow_local: bool, max_bytes: int, memory: Claim) -> bytes:
    ssl_context = await asyncio.to_thread(_ssl_context)
    # No connection is kept, as its certificate was for one name only.
    transport = httpx.AsyncHTTPTransport(ssl_context, limits=httpx.Limits(max_keepalive_connections=0))
    timeout = httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S)
    # No proxy is taken from the environment, as it would look the name up again.
    async with httpx.AsyncClient(transport=transport, timeout=timeout, trust_env=False) as client:
        for _ in range(_MAX_REDIRECTS + 1):
            response = await _get_from_checked_address(client, url, allow_local)
            try:
                if not response.has_redirect_location:
                    return await _read_body(response, max_bytes, memory)
            finally:
                await response.aclose()
            url = url.join(response.headers["location"])
    raise InvalidRequest(f"it is redirected more than {_MAX_REDIRECTS} times.")


async def _get_from_checked_address(client: httpx.AsyncClient, url: httpx.URL, allow_local: bool) -> httpx.Response:
    """Connects to the very addresses that were checked, since a second look-up could give others."""
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequest("it leads to a URL that is not http or https, or has no host.")
    host = url.raw_host.decode()
    addresses = await _resolve(host)
    if not allow_local and not all(map(is_public, addresses)):
        raise InvalidRequest(f"{url.host} is a private address. {_LOCAL_HINT}")
    headers = {"Host": url.netloc.decode(), "User-Agent": f"batching/{__version__}", "Accept-Encoding": "identity"}

    async def get(address: str) -> httpx.Response:
        request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions={"sni_hostname": host})
        return await client.send(request, stream=True)

    *others, last = addresses
    for address in others:
        try:
            return await get(address)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await get(last)


async def _resolve(host: str) -> list[str]:
    """The host's distinct addresses, in the resolver's order."""
    # uvloop's own look-ups share four threads among all tenants.
    results = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    addresses = [str(socket_address[0]) for *_, socket_address in results]
    return list(dict.fromkeys(addresses))


async def _read_body(response: httpx.Response, max_bytes: int, memory: Claim) -> bytes:
    """Stops as soon as it has more than `max_bytes`."""
    if not response.is_success:
        raise InvalidRequest(f"its server answered with status {response.status_code}.")
    data = bytearray()
    async for chunk in response.aiter_raw():  # raw, since a little compressed data can be a lot
        memory.take(len(chunk))
        data += chunk
        if len(data) > max_bytes:
            break
    return bytes(data)
