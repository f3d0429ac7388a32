"""--tensor-parallel through the real server."""

import ipaddress
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from batching.runtime.backend import TorchBackend
from tests.support.families import family_model
from tests.support.files import COUNT, SAID, TINY
from tests.support.finetune import begin
from tests.support.server import serve, server_process, wait_until
from tests.support.speculation import fates, texts
from tests.support.vision import picture, showing, vision_model
from tests.support.worker_devices import OutOfMemory, OwnSeed

pytestmark = pytest.mark.usefixtures("eager_drafts")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def endless(server):
    stream = server.complete("one, two,", stream=True, max_tokens=2000, extra_body={"ignore_eos": True})
    next(stream)
    return stream


def test_batches_grammars_and_the_prompt_cache(reused_workers):
    with serve(TINY, tensor_parallel=2) as server:
        with ThreadPoolExecutor(8) as pool:
            assert dict(zip(SAID, pool.map(server.say, SAID), strict=True)) == SAID
        assert server.say(COUNT, extra_body={"guided_choice": ["red", "green"]}) in ("red", "green")
        prompt = list(range(10, 110))
        first = server.complete(prompt, max_tokens=8, logprobs=1)
        server.http.post("/unload").raise_for_status()
        second = server.complete(prompt, max_tokens=8, logprobs=1)  # each rank's pages come back from the host
        assert second.usage.prompt_tokens_details.cached_tokens == 96
        expected = pytest.approx(first.choices[0].logprobs.token_logprobs, abs=1e-3)
        assert second.choices[0].logprobs.token_logprobs == expected
        with pytest.raises(openai.BadRequestError, match="--tensor-parallel rules out training"):
            begin(server)


def test_seeded_replies_match_the_unsplit_models_with_drafts_and_a_rank_that_samples_otherwise(
    reused_workers, tmp_path
):
    family_model(tmp_path, "qwen3_5")
    with serve(tmp_path, cache_tokens=192, speculation="off") as server:
        expected = texts(server, n=3)
    settings = {"cache_tokens": 192, "speculation": "ngram", "tensor_parallel": 2}
    with serve(tmp_path, backend=TorchBackend(OwnSeed()), **settings) as server:
        assert texts(server, n=3) == expected
        assert server.scheduler.preemptions and all(fates(server).values())


def test_images(reused_workers, tmp_path):
    vision_model(tmp_path)
    found = []
    for ranks in (1, 2):
        with serve(tmp_path, tensor_parallel=ranks) as server:
            answer = server.chat([showing("What is this?", picture())], max_tokens=4, logprobs=True)
            found.append([each.logprob for each in answer.choices[0].logprobs.content])
    assert found[1] == pytest.approx(found[0], abs=1e-3)


def test_a_step_that_fails_in_one_rank_ends_the_other_which_waits_for_it(reused_workers, started):
    with serve(TINY, backend=TorchBackend(OutOfMemory()), tensor_parallel=2) as server:
        answer = server.post("completions", prompt=[5] * 33)
        assert "worker 1 failed: its device is full" in answer.json()["error"]["message"]
        assert all(process.poll() for process in started[2].processes)


def test_a_dead_worker_fails_its_streams_and_is_replaced_and_workers_die_with_the_server(tmp_path):
    with server_process("--model", TINY, "--tensor-parallel", 2, "--registry", tmp_path / "registry.json") as server:
        main = psutil.Process(server.process.pid)
        first, second = sorted(main.children(), key=lambda worker: worker.cmdline()[-2])
        sockets = first.net_connections() + second.net_connections()
        assert sockets and all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)

        stream = endless(server)
        second.kill()
        with pytest.raises(openai.APIError, match=rf"worker 1 \(process {second.pid}\) was killed by SIGKILL"):
            list(stream)
        wait_until(lambda: has_ended(first))
        assert server.say(COUNT) == SAID[COUNT]

        first, second = main.children()
        stream = endless(server)
        os.kill(second.pid, signal.SIGSTOP)  # so the first waits in an exchange
        try:
            main.kill()
            wait_until(lambda: has_ended(first))
        finally:
            os.kill(second.pid, signal.SIGCONT)
        wait_until(lambda: has_ended(second))
