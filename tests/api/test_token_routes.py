"""The routes that count, encode and decode, against transformers' tokenizer."""

import openai
import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.completions import error_of
from tests.support.files import COUNT, TINY, register, variant
from tests.support.gated import GatedBackend
from tests.support.server import serve, user

TEXT, OTHER = "Greet é 👋<|im_end|> the world.", "owner/other:q4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer adds a BOS."""
    folder = variant(tmp_path_factory.mktemp("models") / "other")
    made = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = made.id_to_token(0)
    made.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 0)])
    made.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def server_and_backend(folder):
    registry, backend = folder.parent / "registry.json", GatedBackend()
    register(registry, OTHER, Entry(model_dir=folder, created=5, settings=ModelSettings(max_seq_len=40)))
    with serve(TINY, registry=registry, backend=backend, max_loaded_models=1) as server:
        yield server, backend


@pytest.fixture
def server(server_and_backend):
    server, backend = server_and_backend
    yield server
    assert backend.loaded == backend.started == ["tiny-fp16"], "a route loaded weights or caused a swap"


def ask(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


@pytest.mark.parametrize("with_bos", [True, False])
def test_text_to_tokens_and_back(with_bos, server, folder):
    reference = AutoTokenizer.from_pretrained(folder)
    tokens = reference.encode(TEXT, add_special_tokens=with_bos)
    assert (tokens[0] == 0) == with_bos
    found = ask(server, "/tokenize", model=OTHER, prompt=TEXT, add_special_tokens=with_bos, return_token_strs=True)
    pieces = reference.convert_ids_to_tokens(tokens)
    assert found == {"count": len(tokens), "max_model_len": 40, "tokens": tokens, "token_strs": pieces}
    found = ask(server, "/v1/token/encode", model=OTHER, text=TEXT, add_bos_token=with_bos, encode_special_tokens=False)
    assert found == {"tokens": tokens, "length": len(tokens)}
    assert ask(server, "/detokenize", model=OTHER, tokens=tokens) == {"prompt": reference.decode(tokens)}
    found = ask(server, "/v1/token/decode", model=OTHER, tokens=tokens, decode_special_tokens=False)
    assert found == {"text": reference.decode(tokens, skip_special_tokens=True)}


def test_messages_are_tokenized_as_a_chat_is(server, folder):
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(user(COUNT), add_generation_prompt=True)
    assert ask(server, "/tokenize", model=OTHER, messages=user(COUNT))["tokens"] == expected["input_ids"]
    count = ask(server, "/tokenize", messages=user(COUNT), tools=tools)["count"]
    assert count == server.chat(COUNT, tools=tools, max_tokens=1).usage.prompt_tokens


def test_a_prompt_fits_up_to_the_last_token_of_its_own_models_context(server, folder):
    count = len(AutoTokenizer.from_pretrained(folder).encode(TEXT))
    prompts = [{"model": OTHER, "prompt": TEXT, "max_tokens": 40 - count + more} for more in (0, 1)]
    assert ask(server, "/v1/token_check", prompts=[*prompts, {"prompt": TEXT, "max_tokens": 100}])["prompts"] == [
        {"fits": True, "tokenCount": count, "contextLength": 40},
        {"fits": False, "tokenCount": count, "contextLength": 40},
        {"fits": True, "tokenCount": count - 1, "contextLength": 2048},
    ]


def test_a_completion_gets_one_bos_unless_it_declines(folder):
    plain = AutoTokenizer.from_pretrained(folder).encode(TEXT, add_special_tokens=False)
    bos = AutoTokenizer.from_pretrained(folder).decode([0])
    with serve(folder) as server:

        def prompt(given, **fields):
            answer = server.complete(given, max_tokens=1, extra_body={"return_token_ids": True} | fields)
            return answer.choices[0].prompt_token_ids

        assert prompt(TEXT) == prompt(bos + TEXT) == [0, *plain]
        assert prompt(plain) == prompt(TEXT, add_special_tokens=False) == prompt(TEXT, add_bos_token=False) == plain


def test_tokenizer_info(server, folder):
    info, reference = server.http.get(f"/tokenizer_info?model={OTHER}").json(), AutoTokenizer.from_pretrained(folder)
    assert (info["eos_token"], info["chat_template"]) == (reference.eos_token, reference.chat_template)


def test_models_by_name_and_as_sillytavern_asks(server):
    model = server.openai.models.retrieve(OTHER)
    assert (model.id, model.created, model.max_model_len) == (OTHER, 5, 40)
    assert [each["id"] for each in server.http.get("/v1/model/list").json()["data"]] == ["tiny-fp16", OTHER]
    assert server.http.get("/v1/model").json()["id"] == "tiny-fp16"
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("nope")


def test_without_a_first_model_the_first_in_the_list_answers(server_and_backend, folder):
    with serve(registry=folder.parent / "registry.json") as server:
        assert server.http.get("/v1/model").json()["id"] == OTHER
        assert ask(server, "/v1/token/encode", text="")["tokens"] == [0]
        assert server.core is None


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "x", "messages": user("x")}, "prompt"),
        ("/tokenize", {"messages": [{"role": "wizard"}]}, "messages"),
        ("/detokenize", {"tokens": [384]}, "tokens"),
        ("/v1/token/decode", {"tokens": [-1]}, "tokens"),
        ("/v1/token/encode", {"text": 5}, "text"),
        ("/v1/token_check", {"prompts": [{"prompt": "x", "max_tokens": -1}]}, "prompts"),
    ],
)
def test_a_bad_value_is_a_400_that_names_its_field(route, body, field, server):
    error = error_of(server.http.post(route, json=body), 400)
    assert error["param"] == field and error["message"].startswith(field)
