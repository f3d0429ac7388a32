"""What one tenant's files and jobs may take from the others, and tell them."""

import socket
import threading
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest

from batching.finetune import dataset_builder
from batching.registry.store import Entry, editing
from tests.support.files import ANSWERS, COUNT, TINY, register
from tests.support.finetune import (
    SMALL,
    acting_with,
    begin,
    chat,
    current,
    ended,
    events,
    job_request,
    lines,
    listed_models,
    upload,
    wait_for_event,
    wait_until,
)
from tests.support.gated import Gate
from tests.support.server import PATIENCE_S, serve
from tests.support.tenants import add_tenant, bearer

MIB = 1 << 20
ADMIN_KEY = "secret"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    keys = {name: add_tenant(home / "keys.json", name) for name in ("ann", "bob")} | {"admin": ADMIN_KEY}
    limits = {"max_stored_size": 16 / 1024, "max_jobs": 8}
    with serve(
        TINY, registry=home / "registry.json", key_file=home / "keys.json", api_key=ADMIN_KEY, **limits
    ) as server:
        server.home, server.keys, server.jobs = home, keys, server.openai.fine_tuning.jobs
        yield server


@pytest.fixture
def server(shared):
    """It acts as Ann, and is emptied afterwards."""
    with acting_with(shared, shared.keys["ann"]):
        yield shared
    with acting_with(shared, ADMIN_KEY):
        for job in list(shared.jobs.list()):
            job_request(shared, "POST", job, "/cancel")
            assert job_request(shared, "DELETE", job).status_code == 200
        for file in list(shared.openai.files.list()):
            shared.openai.files.delete(file.id)
    assert not list(shared.home.glob("finetune/*/*"))


def as_bob(server):
    return acting_with(server, server.keys["bob"])


def begin_upload(server, size_bytes):
    """Sends the headers and the start of a form, and returns the connection and the rest."""
    form = server.http.build_request("POST", "/v1/files", data={"purpose": "x"}, files={"file": b"x" * size_bytes})
    body, address = form.read(), urlsplit(server.url)
    headers = "".join(f"{name}: {value}\r\n" for name, value in {**form.headers, **bearer(server.keys["ann"])}.items())
    connection = socket.create_connection((address.hostname, address.port), PATIENCE_S)
    connection.sendall(f"POST /v1/files HTTP/1.1\r\n{headers}\r\n".encode() + body[:1000])
    return connection, body[1000:]


def partial_uploads(server):
    return list(server.home.glob("finetune/files/*.new"))


def test_a_model_made_with_the_api_key_is_private(server):
    with acting_with(server, ADMIN_KEY):
        name = ended(server, begin(server, n_epochs=2, **SMALL)).fine_tuned_model
        assert name in listed_models(server)
    assert listed_models(server) == {server.model}
    with pytest.raises(openai.NotFoundError):
        server.say(COUNT, model=name)


def test_errors_name_nothing_of_another_tenants(server, hold):
    register(server.home / "registry.json", "bobs-secret", Entry(model_dir=TINY, owner="bob"))
    register(server.home / "registry.json", "fleeting", Entry(model_dir=TINY))
    hold.after, file = 0, upload(server, lines(chat("A", "B")))
    with acting_with(server, ADMIN_KEY):
        admins = server.jobs.create(model=server.model, training_file=file)
    with pytest.raises(openai.BadRequestError, match="still needs this file") as refusal:
        server.openai.files.delete(file)
    assert admins.id not in refusal.value.message

    wait_until(lambda: hold.is_reached)
    wait_for_event(server, job := begin(server, model="fleeting", **SMALL), "waits for another")
    with editing(server.home / "registry.json") as entries:
        del entries["fleeting"]
    with acting_with(server, ADMIN_KEY):
        server.jobs.cancel(admins.id)
    wait_for_event(server, job, "The job waits. The model")
    with editing(server.home / "registry.json") as entries:
        del entries["bobs-secret"]
    assert not any("bobs-secret" in event.message for event in events(server, job))


def test_eight_jobs_on_a_big_file_take_one_thread_and_keep_nobody_waiting(server, monkeypatch):
    gate, threads, reply_examples = Gate(), [], dataset_builder.reply_examples

    def gated(conversation, *given):
        for example in reply_examples(conversation, *given):
            if len(conversation.messages) == 80:
                threads.append(threading.current_thread())
                gate.enter()
            yield example

    monkeypatch.setattr(dataset_builder, "reply_examples", gated)
    monkeypatch.setattr(dataset_builder, "SLICE_S", 0)
    gate.allow(0)
    try:
        file = upload(server, lines(chat(*"AB" * 40)) * 2000)
        anns = [server.jobs.create(model=server.model, training_file=file, hyperparameters=SMALL) for _ in range(8)]
        wait_until(lambda: gate.held)
        with as_bob(server):
            assert server.say(COUNT) == ANSWERS[COUNT] and len(threads) == 1
            bobs = begin(server, n_epochs=1, **SMALL)
            # Each look lets Ann's reading go on by one reply, of 80,000.
            wait_until(lambda: gate.allow(1) or current(server, bobs).status == "succeeded", 0.02)
        assert {current(server, job).status for job in anns} == {"validating_files"}
        with pytest.raises(openai.RateLimitError, match="--max-jobs"):
            begin(server)
    finally:
        gate.allow(None)
    for job in reversed(anns):
        assert server.jobs.cancel(job.id).status == "cancelled"
    assert gate.passed < 80_000 and not list(server.home.rglob("*.tokens*"))


def test_tenants_take_turns_at_training(server, hold):
    hold.after = 0
    for seed, event in ((1, "Training starts"), (2, "waits for another"), (3, "waits for another")):
        wait_for_event(server, last := begin(server, n_epochs=1, seed=seed, **SMALL), event)
    with as_bob(server):
        wait_for_event(server, begin(server, n_epochs=1, seed=9, **SMALL), "waits for another")
    hold.after = None
    ended(server, last)
    assert hold.seeds == [1, 9, 2, 3]


def test_a_long_job_gives_way_to_another_tenants_and_goes_on(server, hold, monkeypatch):
    monkeypatch.setattr("batching.finetune.worker.TIME_SLICE_S", 0)
    hold.after, long = 1, begin(server, n_epochs=4, seed=1, **SMALL)
    wait_until(lambda: hold.is_reached)
    with as_bob(server):
        wait_for_event(server, begin(server, n_epochs=1, seed=9, **SMALL), "waits for another")
    hold.after = None
    ended(server, long)
    assert hold.seeds == [1, 1, 9, 1, 1]


def test_an_upload_is_counted_before_it_arrives_and_freed_if_it_never_does(server):
    first, rest = begin_upload(server, 10 * MIB)
    with closing(first):
        wait_until(lambda: partial_uploads(server))  # it is written to the store as it comes, and to no other folder
        with closing(begin_upload(server, 10 * MIB)[0]) as second:
            assert second.recv(12) == b"HTTP/1.1 400"
        with as_bob(server):
            upload(server, b"x" * 10 * MIB)
    wait_until(lambda: not partial_uploads(server))
    third, rest = begin_upload(server, 10 * MIB)
    with closing(third):
        third.sendall(rest)
        assert third.recv(12) == b"HTTP/1.1 200"


def test_an_upload_of_unknown_length_is_refused_once_it_passes_the_quota(server):
    form = server.http.build_request("POST", "/v1/files", data={"purpose": "x"}, files={"file": b"x" * 17 * MIB})
    headers = {"content-type": form.headers["content-type"]} | bearer(server.keys["ann"])
    response = server.http.post("/v1/files", content=iter([form.read()]), headers=headers)
    assert response.status_code == 400 and "--max-stored-size" in response.text and not partial_uploads(server)


def test_tiny_files_and_finished_jobs_fill_the_quota_until_they_are_deleted(server):
    failed = ended(server, begin(server, b"?", **SMALL), "failed")
    for _ in range(14):
        upload(server, b"")
    with pytest.raises(openai.BadRequestError, match="--max-stored-size"):
        upload(server, b"")
    with pytest.raises(openai.BadRequestError, match="--max-stored-size"):
        server.jobs.create(model=server.model, training_file=failed.training_file, hyperparameters=SMALL)
    assert job_request(server, "DELETE", failed).json()["deleted"]
    upload(server, b"")


def test_a_jobs_results_count_before_they_are_written(server):
    with pytest.raises(openai.BadRequestError, match="--max-stored-size"):
        begin(server, lora_rank=256)
    endless = begin(server, lines(chat("A", "B")) * 10, n_epochs=10_000, batch_size=1, **SMALL)
    assert "--max-stored-size" in ended(server, endless, "failed").error.message


def test_its_owner_deletes_a_job_with_all_that_it_made(server, hold):
    kept = ended(server, begin(server, n_epochs=1, **SMALL))
    hold.after, job = 0, begin(server, **SMALL)
    assert "Cancel it first" in job_request(server, "DELETE", job).json()["error"]["message"]
    hold.after = None
    job = ended(server, job)
    assert len(listed_models(server)) == 5
    assert job_request(server, "DELETE", job).json() == {"id": job.id, "object": "fine_tuning.job", "deleted": True}
    assert job_request(server, "GET", job).status_code == job_request(server, "DELETE", job).status_code == 404
    assert listed_models(server) == {server.model, kept.fine_tuned_model}
    assert job.id not in (server.home / "registry.json").read_text()
    assert not [path for name in (job.id, *job.result_files) for path in server.home.rglob(f"{name}*")]
    assert server.openai.files.retrieve(job.training_file)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"files": {"file": b"x"}}, "purpose: Field required"),
        ({"data": {"purpose": "x"}, "files": {"other": b"x"}}, "file: Field required"),
        ({"data": {"purpose": "x", "file": "a.jsonl"}, "files": {"other": b"x"}}, "file: It must be a file"),
        ({"data": {"purpose": "x"}, "files": [("file", b"x"), ("file", b"y")]}, "An upload holds one file"),
        ({"data": {"purpose": "x" * 5000}, "files": {"file": b"x"}}, "more than 4096 bytes"),
        ({"data": {"purpose": "x", "expires_after[seconds]": "3600"}, "files": {"file": b"x"}}, "expires_after"),
        ({"json": {"purpose": "x"}}, "multipart/form-data"),
        ({"content": b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nxyz'}, "ends before"),
    ],
)
def test_a_bad_form_leaves_nothing(server, form, cause):
    kind = {"content-type": "multipart/form-data; boundary=b"} if "content" in form else {}
    response = server.http.post("/v1/files", headers=bearer(server.keys["ann"]) | kind, **form)
    assert response.status_code == 400 and cause in response.text
    assert not list(server.home.glob("finetune/files/*"))
