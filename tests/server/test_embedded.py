"""The server inside another program."""

import asyncio
import gc
import json
import logging
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

from batching import BatchingError, Server
from batching.engine.engine import Engine
from batching.runtime.native_model import NativeModel
from batching.text.tokenizer import Tokenizer
from tests.support.embeddings import FIXTURES
from tests.support.files import ANSWERS, COUNT, ROOT, TINY
from tests.support.server import PATIENCE_S, user


@pytest.fixture
async def small(tmp_path):
    # The client and the tests use this loop's workers, so it gets one now and never another.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    await asyncio.to_thread(int)
    return {"registry": tmp_path / "registry.json", "device": "cpu", "cache_tokens": 1024}


def client_of(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


async def count(server, model=TINY.name):
    async with client_of(server) as client:
        answer = await client.chat.completions.create(model=model, messages=user(COUNT), temperature=0)
    return answer.choices[0].message.content


def settings_of_the_process():
    loggers = [logging.getLogger(name) for name in ("", "batching", "uvicorn", "uvicorn.access", "uvicorn.error")]
    return (
        [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        (sys.getswitchinterval(), gc.get_freeze_count() > 0, torch.is_grad_enabled(), torch.get_default_dtype()),
    )


def holdings():
    threads = set(threading.enumerate())
    sockets = {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    kinds = Engine, NativeModel, Tokenizer, torch.nn.Embedding
    return (
        threads,
        sockets,
        asyncio.all_tasks(),
        {(type(each), id(each)) for each in gc.get_objects() if type(each) in kinds},
    )


def left_since(before):
    return [each for now, then in zip(holdings(), before, strict=False) for each in now - then]


async def test_it_changes_nothing_and_leaves_nothing_and_starts_again(small):
    server = Server(TINY, **small)
    gc.unfreeze()  # so that a freeze by the server shows
    gc.collect()
    settings, before = settings_of_the_process(), holdings()
    for _ in range(2):
        assert await server.start() == server.url
        await server.add_model("encoder", FIXTURES / "bert")
        async with client_of(server) as client:
            await client.embeddings.create(model="encoder", input="a")
        assert await count(server) == ANSWERS[COUNT]
        assert settings_of_the_process() == settings
        assert all(now - then for now, then in zip(holdings(), before, strict=True) if now != asyncio.all_tasks())
        await server.stop()
        assert not left_since(before)
        assert settings_of_the_process() == settings


async def test_two_run_at_once_and_each_has_its_own_models(small):
    async with Server(TINY, **small) as first, Server(**small) as second:
        await second.add_model("short", TINY, aliases=["gpt-4"], stop="three")
        await first.add_alias("gpt-4", TINY.name)
        whole, short = await asyncio.gather(count(first, "gpt-4"), count(second, "gpt-4"))
        assert (whole, short) == (ANSWERS[COUNT], ANSWERS[COUNT].partition("three")[0])
        with pytest.raises(openai.NotFoundError):
            await count(first, "short")

        await second.add_model("whole", TINY)
        await second.add_alias("gpt-4", "whole")
        assert await count(second, "gpt-4") == whole
        async with client_of(second) as client:
            assert {model.id async for model in client.models.list()} == {"short", "whole", "gpt-4"}
    assert not list(small["registry"].parent.iterdir())


async def test_only_what_it_is_asked_to_save_reaches_the_registry(small):
    async with Server(**small) as server:
        await server.add_model("kept", TINY, aliases=["first"], top_k=3, save=True)
        await server.add_alias("second", "first", save=True)
        await server.add_alias("passing", "kept")
        await server.add_model("unsaved", TINY)
        assert await count(server, "passing") == ANSWERS[COUNT]
        for attempt, message in [
            (lambda: server.add_alias("other", "unsaved", save=True), "cannot be saved"),
            (lambda: server.add_alias("kept", "unsaved"), "is the name of a model"),
            (lambda: server.add_alias("other", "absent"), "does not exist"),
            (lambda: server.add_model("other", TINY / "absent"), "does not exist"),
            (lambda: server.add_model("two words", TINY), "without spaces"),
            (lambda: server.add_model("other", TINY, top_kk=1), "top_kk"),
            (server.start, "started already"),
        ]:
            with pytest.raises(BatchingError, match=message):
                await attempt()
    [(name, entry)] = json.loads(small["registry"].read_bytes())["models"].items()
    assert (name, entry["aliases"], entry["settings"]) == ("kept", ["first", "second"], {"top_k": 3})


async def test_a_start_that_fails_raises_and_leaves_nothing(small, tmp_path):
    with pytest.raises(BatchingError, match="prot"):
        Server(prot=1)
    before = holdings()[:3]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for server, message in {
            Server(port=taken.getsockname()[1], **small): "Cannot listen",
            Server(**small | {"device": "abacus"}): "abacus",
            Server(tmp_path, **small): "no config.json",
        }.items():
            with pytest.raises(BatchingError, match=message):
                await server.start()
            with pytest.raises(BatchingError, match="not running"):
                await server.add_alias("a", "b")
            await server.stop()
    assert not left_since(before)


async def test_the_loop_runs_during_a_load_and_can_cancel_the_start(small, monkeypatch):
    loading, may_go_on, load = threading.Event(), threading.Event(), NativeModel.load

    def held(*arguments):
        loading.set()
        assert may_go_on.wait(PATIENCE_S)
        load(*arguments)

    monkeypatch.setattr(NativeModel, "load", held)
    before = holdings()[:3]
    starting = asyncio.create_task(Server(TINY, **small).start())
    assert await asyncio.to_thread(loading.wait, PATIENCE_S)
    starting.cancel()
    may_go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert not left_since(before)


def test_importing_it_waits_for_nothing_heavy():
    code = "import sys, batching; assert 'pydantic' not in sys.modules; batching.Server(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "fastapi", "tokenizers", "numpy"} & set(imported)
