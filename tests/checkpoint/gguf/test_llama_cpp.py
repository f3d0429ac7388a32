"""Real vocabularies and a real model, with llama.cpp's source as pip downloads it. Nothing is compiled."""

import ast
import re
import subprocess
import sys
import unicodedata

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from batching.checkpoint.gguf.header import read_header
from batching.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from batching.checkpoint.gguf.tokenizer import GgufVocabulary
from batching.checkpoint.source import open_source
from batching.registry.hub import download
from batching.text.template import load_template
from batching.text.tokenizer import Tokenizer
from tests.support.embeddings import MINILM, PROSE, cosines, embed, minilm_vectors
from tests.support.files import SMOLLM
from tests.support.prompts import request_for
from tests.support.server import serve, user

pytestmark = pytest.mark.slow
SEPARATOR = "\n__ggml_vocab_test__\n"


def texts_of(llama_cpp, name="qwen35"):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf.inp"
    return path.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


def rebuilt(llama_cpp, name, **keys):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    stated = read_header([path]).metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return GgufVocabulary(stated).tokenizer(path)


VOCABULARIES = (
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokens_are_those_that_llama_cpp_expects(name, llama_cpp):
    tokenizer = rebuilt(llama_cpp, name, **{"normalizer.nfc": False})  # which llama.cpp leaves out
    # Like transformers, we put no second space before a text that starts with one.
    texts = [f" {text}" if text and name in ("llama-spm", "phi-3") else text for text in texts_of(llama_cpp, name)]
    lines = (llama_cpp / "models" / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert len(lines) > 40
    found = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    assert found == [list(map(int, line.split())) for line in lines]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("llama-bpe", {"<|end_of_text|>", "<|eot_id|>"}),
        ("refact", {"<|endoftext|>", "<fim_pad>", "<reponame>"}),
    ],
)
def test_end_tokens_are_those_that_llama_server_lists(name, expected, llama_cpp):
    stated = read_header([llama_cpp / "models" / f"ggml-vocab-{name}.gguf"]).metadata
    assert {stated["tokenizer.ggml.tokens"][token] for token in GgufVocabulary(stated).end_tokens} == expected


def test_every_byte_level_name_of_llama_cpp_is_known(llama_cpp):
    code = (llama_cpp / "src" / "llama-vocab.cpp").read_text("utf-8")
    unknown = set(re.findall(r'tokenizer_pre == "([^"]+)"', code)) - PRE_TOKENIZERS.keys()
    not_byte_level = {
        "gemma4",
        "granite-embed-multi-311m",
        "mmbert",
        "sarvam-moe",
        "domyn-small",
        "soprano",
        "whitespace",
    }
    assert unknown <= not_byte_level


def test_qwen_composes_accents_as_its_original_does(llama_cpp):
    tokenizer = rebuilt(llama_cpp, "qwen2")
    assert tokenizer.encode(unicodedata.normalize("NFD", "résumé")).ids == tokenizer.encode("résumé").ids


@pytest.mark.parametrize(("pre", "case"), [("tekken", "TEKKEN"), ("gpt-4o", "GPT4O")])
def test_words_split_by_the_pattern_that_llama_cpp_quotes_from_the_original(pre, case, llama_cpp):
    code = (llama_cpp / "src" / "llama-vocab.cpp").read_text("utf-8")
    quoted = re.search(rf'case LLAMA_VOCAB_PRE_TYPE_{case}:.*?original regex[^"]*(".*?")', code, re.DOTALL)[1]
    original = pre_tokenizers.Split(Regex(ast.literal_eval(quoted)), "isolated")
    ours = rebuilt(llama_cpp, "gpt-2", pre=pre).pre_tokenizer
    for text in [*texts_of(llama_cpp), "camelCase HTTPServer's ǅx a;/\n/b"]:
        assert [span for _, span in ours.pre_tokenize_str(text)] == [s for _, s in original.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gemma3", "google-gemma-2-2b-it"),  # the same turns, but it refuses a system message
        ("gemma4", "google-gemma-4-31B-it"),
        ("harmony", "openai-gpt-oss-120b"),
        ("llama3", "meta-llama-Llama-3.1-8B-Instruct"),
        ("mistral", "Mistral-Small-3.2-24B-Instruct-2506"),
    ],
)
def test_a_built_in_template_writes_a_chat_as_the_published_one(name, published, llama_cpp):
    talk = [{"role": role, "content": f"From {role}."} for role in ("system", "user", "assistant", "user")]
    theirs = load_template(str(llama_cpp / "models" / "templates" / f"{published}.jinja"))
    ours, expected = (
        template.render(talk[name == "gemma3" :], (), {"bos_token": "", "eos_token": "</s>"})
        for template in (load_template(name), theirs)
    )
    undated = re.compile(r"Cutting Knowledge.*\nToday.*\n\n|Current date.*")
    assert undated.sub("", ours) == undated.sub("", expected)


async def test_smollm_as_converted_answers_with_the_original_tokens(llama_cpp, tmp_path):
    folder, path = download(SMOLLM), tmp_path / "smol.gguf"
    convert = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", "q8_0"]
    subprocess.run(convert, check=True)  # noqa: ASYNC221
    # This class takes tokenizer.json as published. AutoTokenizer would drop its rule for digits.
    original = PreTrainedTokenizerFast.from_pretrained(folder)
    ours, texts = Tokenizer(open_source(path)), texts_of(llama_cpp)
    assert [list(ours.with_bos(ours.encode(text))) for text in texts] == [original.encode(text) for text in texts]
    question = "What is the capital of France?"
    for messages in user(question), user("".join(texts)):
        expected = original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert list((await request_for(path, {"messages": messages})).prompt) == expected
    with serve(path) as server:
        choice = server.chat(question, max_tokens=300).choices[0]
    assert choice.message.content.startswith("The capital of France is Paris.")
    assert choice.finish_reason == "stop"


def test_minilm_as_converted_gives_the_vectors_of_sentence_transformers(llama_cpp, tmp_path):
    path = tmp_path / "minilm.gguf"
    convert = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", download(MINILM), "--outfile", path]
    subprocess.run([*convert, "--outtype", "f16"], check=True)
    with serve(path) as server:
        found = embed(server, server.model, PROSE, extra_body={"truncate_prompt_tokens": 256})
    least = cosines(found, minilm_vectors()).min()
    print(f"least cosine {least:.7f}")
    assert least > 0.9999
