"""Images by URL. Every URL that a server is given leads to a site that the test runs on loopback."""

import asyncio
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx
import openai
import pytest

from batching.budget import request_memory
from batching.errors import InvalidRequest
from batching.settings import ServerSettings
from batching.vision import fetch
from tests.support.server import serve, user, wait_until
from tests.support.vision import data_url, file_of, picture

FILE = file_of(picture())


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "absent": 404}.get(kind, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(FILE)
            while kind in ("endless", "slow"):
                self.wfile.write(bytes(1 << 16 if kind == "endless" else 1))
                time.sleep(0.02 * (kind == "slow"))
        self.server.ended.append(self.path)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.socket.listen(64)
        server.asked, server.ended, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def local(qwen):
    with serve(qwen[0], image_urls="local", max_image_size=1) as server:
        yield server


def naming(*urls):
    return user([{"type": "image_url", "image_url": {"url": url}} for url in urls])


def refusal(server, *urls):
    with pytest.raises(openai.BadRequestError, match=f"Image {len(urls)} cannot be used") as caught:
        server.chat(naming(*urls), max_tokens=1)
    return caught.value.message


def test_a_url_gives_what_its_data_does(local, site, tmp_path):
    (path := tmp_path / "an image.png").write_bytes(FILE)
    header, data = data_url(FILE).split(",")
    wrapped = "\r\n".join(data[start : start + 76] for start in range(0, len(data), 76))
    urls = [f"{header},{each}" for each in (data, wrapped, quote(data), data.replace("/", "_").rstrip("="))]
    urls += [f"{site.url}/a.png", f"{site.url}/to?/to?/b.png", f"HTTP://127.0.0.1:{site.server_port}/", path.as_uri()]
    assert len({local.say(naming(url), max_tokens=8) for url in urls}) == 1


def test_files_and_private_addresses_are_refused_by_default(seeing, site, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    hosts = "127.0.0.1", "2130706433", "127.1", "[::ffff:127.0.0.1]"
    for url in (path.as_uri(), *(f"http://{host}:{site.server_port}/" for host in hosts)):
        assert "--image-urls local" in refusal(seeing, url)
    assert "must start with" in refusal(seeing, str(path))
    assert not site.asked


def test_a_redirect_is_checked_too(seeing, site, monkeypatch, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for target, problem in ((f"{site.url}/inner", "private address"), (path.as_uri(), "not http or https")):
        verdicts = iter([True, False])  # the site counts as public for the first request
        monkeypatch.setattr(fetch, "is_public", lambda address, verdicts=verdicts: next(verdicts))
        assert problem in refusal(seeing, f"{site.url}/to?{target}")
    assert [each[:3] for each in site.asked] == ["/to", "/to"]


def test_which_addresses_are_public():
    """Nothing connects to these."""
    private = "10.0.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1"
    private += "fe80::1", "fd00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"
    assert not any(map(fetch.is_public, private))
    assert all(map(fetch.is_public, ("11.0.0.1", "2600::1", "64:ff9b::b00:1")))


async def test_fetching_can_be_turned_off(site):
    settings = ServerSettings(image_urls="off")
    memory = request_memory(settings).claim("")
    assert await fetch.fetch(data_url(FILE), settings, memory) == FILE
    with pytest.raises(InvalidRequest, match="--image-urls off"):
        await fetch.fetch(site.url, settings, memory)
    assert not site.asked


def test_a_download_that_goes_wrong_says_how(local, site, tmp_path, monkeypatch):
    assert "status 404" in refusal(local, f"{site.url}/absent")
    assert "redirected more than 5" in refusal(local, f"{site.url}/loop")
    assert "larger than 1 MiB (--max-image-size)" in refusal(local, f"{site.url}/endless")
    assert "is not a file" in refusal(local, tmp_path.as_uri())
    assert "has no host" in refusal(local, "http://")
    assert "must have the form" in refusal(local, "data:,")
    monkeypatch.setattr(fetch, "TIMEOUT_S", 0.2)
    assert "took more than 0.2 seconds" in refusal(local, f"{site.url}/slow")


async def test_slow_downloads_hold_up_nobody_and_end_with_their_clients(local, site, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_S", None)
    count, body = 33, {"messages": naming(f"{site.url}/slow")}  # more than an event loop has threads
    async with httpx.AsyncClient(base_url=local.url, timeout=None, trust_env=False) as client:
        waiting = [asyncio.create_task(client.post("/v1/chat/completions", json=body)) for _ in range(count)]
        await asyncio.to_thread(wait_until, lambda: len(site.asked) == count)
        for messages in ("Hi", naming(data_url(FILE))):
            assert (await asyncio.to_thread(local.chat, messages, max_tokens=1)).usage.completion_tokens == 1
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
    await asyncio.to_thread(wait_until, lambda: len(site.ended) == count)
