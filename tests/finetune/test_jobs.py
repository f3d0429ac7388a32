"""Files and jobs as the official client uses them."""

import csv
import json
import math

import openai
import pytest
from websockets.sync.client import connect

from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.files import TINY, register
from tests.support.finetune import FACT, QUESTION, begin, chat, ended, events, job_request, lines, losses, upload
from tests.support.server import serve
from tests.support.tenants import add_tenant, bearer

RECORDS = [chat(QUESTION, FACT), chat("Grüß dich", "Servus\u2028!", "And?", "No more.")]
CLEAN = lines(*RECORDS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(TINY, registry=(registry := tmp_path_factory.mktemp("home") / "registry.json")) as server:
        server.registry, server.jobs = registry, server.openai.fine_tuning.jobs
        yield server


def test_files_are_stored_listed_read_and_deleted(server):
    files = server.openai.files
    made = [files.create(file=(f"../données {n}.jsonl", b"\xff\r\n" * n), purpose="user_data") for n in range(3)]
    assert [(each.bytes, each.filename, each.status) for each in made[2:]] == [(6, "../données 2.jsonl", "processed")]
    assert list(files.list(purpose="user_data", limit=2)) == made[::-1]
    assert list(files.list(purpose="user_data", order="asc")) == made
    assert (files.retrieve(made[2].id), files.content(made[2].id).read()) == (made[2], b"\xff\r\n" * 2)
    assert files.delete(made[2].id).deleted and not list(server.registry.parent.rglob(f"{made[2].id}*"))
    for call in (files.retrieve, files.content, files.delete, server.jobs.retrieve, server.jobs.cancel):
        with pytest.raises(openai.NotFoundError):
            call(made[2].id)


def test_a_job_with_the_defaults_reports_all_that_the_client_reads(server):
    fields = {"suffix": "my facts", "metadata": {"team": "a"}, "validation_file": upload(server, CLEAN)}
    first = begin(server, CLEAN * 10, fields=fields, n_epochs="auto")
    assert (first.status, first.fine_tuned_model, first.trained_tokens) == ("validating_files", None, None)
    job = ended(server, first)
    type(job).model_validate(job.to_dict())
    assert job.hyperparameters.to_dict() == job.method.supervised.hyperparameters.to_dict()
    assert job.hyperparameters.to_dict() == {
        "n_epochs": 3,
        "batch_size": 16,
        "learning_rate": 2e-4,
        "learning_rate_multiplier": 1,
        "seed": 42,
        "lr_scheduler": "cosine",
        "warmup_ratio": 0.1,
        "weight_decay": 0.01,
        "max_seq_len": 4096,
        "lora_rank": 16,
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    }
    whole = [
        server.chat(each["messages"], max_tokens=1, extra_body={"add_generation_prompt": False}) for each in RECORDS
    ]
    assert job.trained_tokens == 30 * sum(each.usage.prompt_tokens - 1 for each in whole)  # but for the last newline

    rows = list(csv.DictReader(server.openai.files.content(job.result_files[0]).text.splitlines()))
    assert [float(row["train_loss"]) for row in rows] == losses(server, job)
    rates = [2e-4, *(1e-4 * (1 + math.cos(math.pi * step / 5)) for step in range(5))]
    assert [float(row["learning_rate"]) for row in rows] == pytest.approx(rates)
    checkpoints = list(server.jobs.checkpoints.list(job.id, limit=2))
    assert [each.step_number for each in checkpoints] == [6, 4, 2]
    assert checkpoints[0].metrics.full_valid_loss == float(rows[-1]["full_valid_loss"])
    assert checkpoints[0].metrics.full_valid_loss < checkpoints[2].metrics.full_valid_loss
    assert checkpoints[0].fine_tuned_model_checkpoint == job.fine_tuned_model == f"tiny-fp16-my-facts:{job.id[-8:]}"
    for each in (*checkpoints, *events(server, job)):
        type(each).model_validate(each.to_dict())
    assert {server.openai.models.retrieve(each.fine_tuned_model_checkpoint).parent for each in checkpoints} == {
        job.model
    }
    assert list(server.jobs.list_events(job.id, limit=3)) == events(server, job)[::-1]

    later = begin(server, fields={"hyperparameters": {"n_epochs": 9, "lora_rank": 4}, "seed": 7}, n_epochs=1)
    assert (later.hyperparameters.n_epochs, later.hyperparameters.lora_rank, later.seed) == (1, 4, 7)
    assert [each.id for each in server.jobs.list(limit=1)][:2] == [ended(server, later).id, job.id]
    assert list(server.jobs.list(metadata={"team": "a"})) == [job]
    with pytest.raises(openai.BadRequestError, match="already succeeded"):
        server.jobs.cancel(job.id)
    with pytest.raises(openai.BadRequestError, match="Name its base, tiny-fp16"):
        begin(server, model=job.fine_tuned_model)


def test_data_as_people_save_it_trains_the_same(server):
    roles = {"user": "Human", "assistant": "GPT"}
    shared = [
        {
            "id": 1,
            "conversations": [{"from": roles[turn["role"]], "value": turn["content"]} for turn in each["messages"]],
        }
        for each in RECORDS
    ]
    array = json.dumps(RECORDS, indent=2)
    forms = [
        b"\xef\xbb\xbf\r\n" + CLEAN.replace(b"\n", b"\r\n \r\n").replace(b'"user"', b'"USER "'),
        b"".join(b"\xef\xbb\xbf" + lines(each) for each in shared).rstrip(),
        array.replace("\n", "\r\n").encode("utf-16"),
        array.replace('"content": "No more."', '"content": [{"type": "text", "text": "No more."}]').encode(),
    ]
    clean, *others = (ended(server, begin(server, form, n_epochs=1)) for form in (CLEAN, *forms))
    for job in others:
        assert (job.trained_tokens, losses(server, job)) == (clean.trained_tokens, losses(server, clean))


PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "holds no examples"),
        (CLEAN + b'\n{"messages": [\n' + CLEAN, "Line 4: The record is not valid JSON"),
        (CLEAN + "é".encode("cp1252"), "Line 3: It is not UTF-8"),
        (b"[\n" + CLEAN + b",\n7]", "Line 5: A record must be a JSON object"),
        (CLEAN + lines({"prompt": "a", "completion": "b"}), "Line 3: A record needs `messages` or `conversations`"),
        (CLEAN.replace(b'"user"', b'"narrator"'), "Line 1: messages.0.role: Input should be"),
        (CLEAN + lines(chat("Anyone?")), "Line 3: It has no assistant's message"),
        (lines(chat("Anyone?", None)), "Line 1: messages.1: The assistant's message has no content"),
        (CLEAN + lines(chat(None, "No.")), "Line 3: messages.0: The message has no `content`"),
        (CLEAN.replace(b'"content": "And?"', b'"text": "And?"'), "Line 2: messages.2: The message has no `content`"),
        (lines(chat(PICTURE, "A cat.")), "Line 1: It has an image"),
        (
            lines(chat("a " * 5000, "b")),
            "1 of 1 examples are too long: they have over 2048 tokens (the model's context)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_fails_the_job_before_training(server, content, cause):
    job = ended(server, begin(server, content), "failed")
    assert cause in job.error.message and (job.error.code, job.error.param) == (
        "invalid_training_file",
        "training_file",
    )
    assert not losses(server, job) and events(server, job)[-1].level == "error"


def test_a_rank_that_could_not_be_served_is_not_trained(server):
    job = ended(server, begin(server, lora_rank=8192), "failed")
    assert "--lora-ranks" in job.error.message and not losses(server, job)


def test_a_few_long_examples_are_counted_and_left_out_whole(server):
    """Past the context, past what is worth tokenizing, and past what is worth parsing."""
    long, longer, longest = (lines(chat(QUESTION, "a " * (size // 2))) for size in (6000, 70_000, 9_000_000))
    short = lines(chat("A", "B")) * 100
    job = ended(server, begin(server, long + short + longer + longest + short, n_epochs=1, batch_size=200))
    [warning] = [each.message for each in events(server, job) if each.level == "warn"]
    assert "3 more are left out, as they have over 2048 tokens" in warning and "lines: 1, 102, 103." in warning
    assert job.trained_tokens == 200 * ended(server, begin(server, lines(chat("A", "B")), n_epochs=1)).trained_tokens


@pytest.mark.parametrize("field", ["training_file", "validation_file"])
def test_a_job_that_would_lose_many_examples_fails_before_training(server, field):
    mostly_long = upload(server, CLEAN + lines(chat(QUESTION, FACT * 9)) * 30)
    files = {"training_file": upload(server, CLEAN)} | {field: mostly_long}
    job = ended(server, server.jobs.create(model=server.model, hyperparameters={"max_seq_len": 80}, **files), "failed")
    assert "30 of 32 examples are too long: they have over 80 tokens (max_seq_len)" in job.error.message
    assert job.error.param == field and not losses(server, job)


CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("record", "reply", "cause"),
    [
        ({"images": ["cat.png"]}, {}, "images: Only text"),
        ({"functions": [{"name": "look"}]}, {}, "functions: This older form"),
        ({"weight": 0}, {}, "weight: Give each"),
        ({"rejected": "No."}, {}, "rejected: Only supervised"),
        ({"system": "Be rude."}, {}, "system: The messages have another"),
        ({}, {"train": False}, "messages.2.train: Use a `weight`"),
        ({}, {"function_call": CALL["function"]}, "messages.2.function_call"),
        ({}, {"role": "user", "weight": 1}, "messages.2.weight: Only the assistant's"),
        ({}, {"reasoning_content": "Hm."}, "messages.2.reasoning_content: The chat template leaves it out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_be_lost_is_refused_by_name(server, tmp_path_factory, record, reply, cause):
    template = tmp_path_factory.getbasetemp() / "plain.jinja"
    template.write_text("{{ tools or '' }}" + TURNS.replace("%s", "{{ m.content }}") + ASKS.replace("%s", ""))
    register(server.registry, "plain", Entry(model_dir=TINY, settings=ModelSettings(template=str(template))))
    asked, answered = chat(QUESTION, FACT)["messages"]
    messages = [{"role": "system", "content": "Be kind."}, asked, answered | reply]
    job = ended(server, begin(server, lines({"messages": messages} | record), model="plain"), "failed")
    assert f"Line 1: {cause}" in job.error.message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"training_file": str(TINY / "config.json")}, "training_file: No file has the id"),
        ({"validation_file": "../registry.json"}, "validation_file: No file has the id"),
        ({"method": {"type": "dpo"}}, "method.type"),
        ({"hyperparameters": {"epochs": 2}}, "hyperparameters.epochs"),
        ({"hyperparameters": {"batch_size": 0}}, "hyperparameters.batch_size"),
        ({"hyperparameters": {"target_modules": ["q_proj", "lm_head"]}}, "lm_head"),
        ({"suffix": "a/b"}, "suffix"),
        ({"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]}, "integrations"),
        ({"extra_body": {"train_on_inputs": True}}, "train_on_inputs"),
        ({"extra_body": {"n_epochs": 0}}, "n_epochs"),
        ({"metadata": {"notes": "x" * 20_000}}, "metadata"),
    ],
)
def test_a_bad_request_makes_no_job(server, fields, cause):
    before = [each.id for each in server.jobs.list()]
    with pytest.raises(openai.BadRequestError, match=cause):
        server.jobs.create(**{"model": server.model, "training_file": upload(server, CLEAN)} | fields)
    assert [each.id for each in server.jobs.list()] == before


def test_files_jobs_and_their_models_belong_to_their_tenant(tmp_path):
    keys = {name: add_tenant(tmp_path / "keys.json", name) for name in ("ann", "bob")} | {"admin": "secret"}
    with serve(TINY, key_file=tmp_path / "keys.json", api_key="secret") as server:
        client, server.openai.api_key = server.openai, keys["ann"]
        job = ended(server, begin(server, n_epochs=1))
        assert "adapter_path" not in job.to_dict()
        merge = server.http.post(f"/v1/fine_tuning/jobs/{job.id}/merge", headers=bearer(keys["ann"]))
        assert merge.status_code == 403
        for name, sees in (("ann", True), ("admin", True), ("bob", False)):
            client.api_key = keys[name]
            with connect(f"ws{server.url[4:]}/ws/status", additional_headers=bearer(keys[name]), proxy=None) as feed:
                assert len(json.loads(feed.recv())["jobs"]) == sees
            assert (len(list(client.files.list())), len(list(client.fine_tuning.jobs.list()))) == (2 * sees, sees)
            assert (job.fine_tuned_model in {model.id for model in client.models.list()}) == sees
        jobs = client.fine_tuning.jobs
        for verb, route in (("DELETE", ""), ("POST", "/rebase"), ("POST", "/merge")):
            assert job_request(server, verb, job, route).status_code == 404
        for listed, cursor in ((jobs.list, job.id), (client.files.list, job.training_file)):
            with pytest.raises(openai.BadRequestError, match="Nothing in this list"):
                listed(after=cursor)
        with pytest.raises(openai.NotFoundError):
            begin(server, model=job.fine_tuned_model)
        for call, given in (
            *((call, job.id) for call in (jobs.retrieve, jobs.cancel, jobs.list_events, jobs.checkpoints.list)),
            *((call, job.id) for call in (jobs.pause, jobs.resume)),
            *((call, job.result_files[0]) for call in (client.files.content, client.files.delete)),
        ):
            with pytest.raises(openai.NotFoundError):
                call(given)
        with pytest.raises(openai.BadRequestError, match="No file has the id"):
            jobs.create(model=server.model, training_file=job.training_file)


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{% endfor %}"
ASKS = "{% if add_generation_prompt %}<|im_start|>assistant\n%s{% endif %}"
THINKS_LAST = "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"


@pytest.mark.parametrize(
    ("template", "taught"),
    [
        ("chatml", [["One.<|im_end|>", "Three.<|im_end|>"]]),
        (TURNS.replace("%s", THINKS_LAST) + ASKS.replace("%s", ""), [["(hm)One.<|im_end|>"], ["(hm)Three.<|im_end|>"]]),
        (TURNS.replace("%s", "{{ m.content }}") + ASKS.replace("%s", "(hm)"), [["One.<|im_end|>", "Three.<|im_end|>"]]),
        ("{{ .Prompt }}\n{{ .Response }}", [["One.<|im_end|>"], ["Three.<|im_end|>"]]),
    ],
    ids=["plain", "rewrites earlier turns", "asks in another way", "writes no end"],
)
def test_only_the_assistant_is_trained_under_any_template(server, tmp_path, monkeypatch, template, taught):
    from tokenizers import Tokenizer

    from batching.finetune.training.trainer import LoraTrainer

    if "{%" in template:
        (tmp_path / "t.jinja").write_text(template)
        template = str(tmp_path / "t.jinja")
    register(server.registry, "templated", Entry(model_dir=TINY, settings=ModelSettings(template=template)))
    seen, update, decode = [], LoraTrainer.update, Tokenizer.from_file(str(TINY / "tokenizer.json")).decode
    monkeypatch.setattr(LoraTrainer, "update", lambda self, *given: seen.extend(given[0]) or update(self, *given))
    record = chat("A?", "One.", "B?", "Two.", "C?", "Three.", "Unanswered?")
    record["messages"][3]["weight"] = 0
    ended(server, begin(server, lines(record), model="templated", n_epochs=1))
    assert [[decode(each.tokens[at.start : at.stop], False) for at in each.loss_spans] for each in seen] == taught
