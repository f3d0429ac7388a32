"""The tokenizer and template in a file, against those that it was made from."""

import base64

import pytest

from batching.checkpoint.gguf.header import read_header
from batching.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from batching.checkpoint.gguf.tokenizer import GgufVocabulary
from batching.checkpoint.source import open_source
from batching.text.tokenizer import Tokenizer
from tests.support.files import MODELS, TINY, recorded
from tests.support.gguf import FIXTURES, RECITER, SAMPLE, rewrite
from tests.support.prompts import request_for
from tests.support.server import serve, user

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


def tokenizer_of(path):
    return Tokenizer(open_source(path))


@pytest.mark.parametrize("file", ["mistral.gguf", "gemma3.gguf", "gemma3.ollama", "gemma4.gguf", "gemma4.ollama"])
def test_sentence_pieces_are_the_originals_with_bos_and_decode_back(file):
    tokenizer = tokenizer_of(FIXTURES / file)
    tokens = list(tokenizer.with_bos(tokenizer.encode(SAMPLE)))
    assert tokens == recorded(f"gguf/{file.split('.')[0]}")["sample"].tolist()
    assert tokenizer.backend.decode(tokens) == SAMPLE
    assert tokenizer.backend.get_vocab_size() == 384


@pytest.mark.parametrize("body", [{"messages": user(SAMPLE)}, {"prompt": f"<|im_end|>{SAMPLE}"}])
async def test_a_byte_level_prompt_is_that_of_the_folder(body):
    assert (await request_for(FIXTURES / "llama.gguf", body)).prompt == (await request_for(TINY, body)).prompt


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "<s>"])
async def test_a_chat_gets_one_bos_whether_or_not_the_template_writes_it(opening, tmp_path):
    template = {"tokenizer.chat_template": opening + "{{ messages[0].content }}"}
    request = await request_for(
        rewrite(FIXTURES / "mistral.gguf", tmp_path / "m", template), {"messages": user(SAMPLE)}
    )
    assert list(request.prompt) == recorded("gguf/mistral")["sample"].tolist()


async def test_a_blob_without_a_template_gets_that_of_its_family(caplog):
    path, messages = FIXTURES / "gemma3.ollama", [{"role": "system", "content": "Be brief."}, *user("Hi")]
    prompt = (await request_for(path, {"messages": messages})).prompt
    expected = "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    assert tokenizer_of(path).backend.decode(prompt, skip_special_tokens=False) == expected
    assert "built-in gemma3" in caplog.text


def gemma4(name, path):
    """The fixture, with Gemma 4's own tokens in place of its last ones."""
    stated = read_header([FIXTURES / name]).metadata
    own = {"<|turn>": CONTROL, "<turn|>": CONTROL, "<|tool_response>": USER_DEFINED, "</s>": NORMAL}
    tokens = [*stated["tokenizer.ggml.tokens"][: -len(own)], *own]
    kinds = [*stated["tokenizer.ggml.token_type"][: -len(own)], *own.values()]
    kinds[tokens.index("<eos>")] = NORMAL
    known = set(tokens)
    merges = [merge for merge in stated["tokenizer.ggml.merges"] if {*merge.split(), merge.replace(" ", "")} <= known]
    keys = {"tokens": tokens, "token_type": kinds, "merges": merges, "eos_token_id": tokens.index("<turn|>")}
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"eos_token_ids": None}).items()}
    return rewrite(FIXTURES / name, path, keys | {"tokenizer.chat_template": None}), tokens


def test_gemma_4_s_eos_ends_a_reply_though_the_file_calls_it_text(tmp_path):
    path, tokens = gemma4("gemma4.gguf", tmp_path / "m.gguf")
    with serve(path) as server:

        def reply(token, **fields):
            [choice] = server.chat("Hi", logit_bias={tokens.index(token): 100}, max_tokens=2, **fields).choices
            return choice.message.content, choice.finish_reason

        assert reply("<eos>") == ("", "stop")
        assert reply("<eos>", extra_body={"ignore_eos": True}) == ("", "length")
        assert reply("</s>") == ("</s></s>", "length")


@pytest.mark.parametrize(("name", "ending"), [("gemma4", ""), ("gemma4_moe", "<|channel>thought\n<channel|>")])
async def test_only_the_larger_gemma_4_opens_with_empty_reasoning(name, ending, tmp_path):
    """The first fixture has inputs for each layer, as E2B and E4B do. The texts are those of Google's templates."""
    path, _ = gemma4(f"{name}.ollama", tmp_path / "blob")
    prompt = (await request_for(path, {"messages": user("Hi"), "reasoning_effort": "none"})).prompt
    assert prompt == tokenizer_of(path).encode(f"<bos><|turn>user\nHi<turn|>\n<|turn>model\n{ending}")


def test_a_user_defined_token_is_whole_and_shown_but_a_control_token_is_hidden(tmp_path):
    path = rewrite(RECITER, tmp_path / "m", {"tokenizer.ggml.token_type": [CONTROL, USER_DEFINED, CONTROL] + [1] * 381})
    tokenizer = tokenizer_of(path)
    assert tokenizer.encode("<|im_start|><|im_end|>") == (1, 2)
    assert tokenizer.backend.decode([1, 2]) == "<|im_start|>"


def test_a_file_that_names_no_pre_tokenizer_gets_a_warning_unless_its_family_settles_it(caplog, tmp_path):
    tokens = list(map(tokenizer_of(TINY).backend.id_to_token, range(384)))
    marked = {"tokenizer.ggml.tokens": ["<|start_header_id|>", *tokens[1:]]}
    llama3 = tokenizer_of(rewrite(FIXTURES / "llama.ollama", tmp_path / "blob", marked))
    for tokenizer, words in [
        (llama3, ["aB", "'s", "123", "4"]),
        (tokenizer_of(FIXTURES / "gpt_oss.ollama"), ["a", "B's", "123", "4"]),
        (tokenizer_of(FIXTURES / "ministral3.ollama"), ["a", "B", "'s", *"1234"]),
    ]:
        assert [word for word, _ in tokenizer.backend.pre_tokenizer.pre_tokenize_str("aB's1234")] == words
    assert not caplog.text
    tokenizer_of(FIXTURES / "llama.ollama")
    assert "REPLIES MAY BE WORSE" in caplog.text


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ({"<|eot_id|>": CONTROL, "<|eom_id|>": CONTROL}, {"<|start_header_id|>": CONTROL}),
        ({"<|return|>": CONTROL, "<|call|>": CONTROL}, {"<|end|>": CONTROL}),
        ({"<|end|>": CONTROL, "</s>": CONTROL}, {}),
        ({"<end_of_turn>": NORMAL, "<|tool_response>": USER_DEFINED}, {"</s>": USER_DEFINED}),
        ({"<eos>": NORMAL, "<turn|>": CONTROL, "<|tool_response>": CONTROL}, {"</s>": CONTROL}),
        ({"<|end|>": USER_DEFINED, "[EOT]": NORMAL, "<|eot|>": CONTROL}, {"</s>": NORMAL}),
        ({"<|flush|>": CONTROL, "<|calls|>": CONTROL}, {"<|end|>": CONTROL}),
        ({"<|file_sep|>": CONTROL, "<|fim_pad|>": CONTROL}, {"<|fim_prefix|>": CONTROL, "<PAD>": NORMAL}),
    ],
)
def test_which_tokens_end_a_reply(ends, others):
    kinds = dict.fromkeys(["eos", "eot", "eom", "listed"], NORMAL) | ends | others
    keys = {"model": "llama", "tokens": list(kinds), "token_type": list(kinds.values()), "eos_token_ids": [3]}
    keys |= {"eos_token_id": 0, "eot_token_id": 1, "eom_token_id": 2}
    vocabulary = GgufVocabulary({f"tokenizer.ggml.{name}": value for name, value in keys.items()})
    assert vocabulary.end_tokens == list(range(4 + len(ends)))


def test_every_pre_tokenizer_compiles_and_loses_no_text():
    stated = read_header([FIXTURES / "llama.gguf"]).metadata
    for name in PRE_TOKENIZERS:
        tokenizer = GgufVocabulary(stated | {"tokenizer.ggml.pre": name}).tokenizer(FIXTURES)
        assert tokenizer.decode(tokenizer.encode(SAMPLE, add_special_tokens=False).ids) == SAMPLE, name


def test_a_charsmap_that_ollama_wrote_in_base64_is_applied():
    from sentencepiece import SentencePieceNormalizer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    nfkc = ModelProto.FromString(SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto())
    characters = list(base64.b64encode(nfkc.normalizer_spec.precompiled_charsmap).decode())
    original = MODELS / "embeddings" / "xlm-roberta.gguf"
    stated = read_header([original]).metadata | {"tokenizer.ggml.precompiled_charsmap": characters}
    tokenizer = GgufVocabulary(stated).tokenizer(original)
    wide = "\uff4f\uff4e\uff45"
    assert tokenizer.encode(wide).ids == tokenizer.encode("one").ids != tokenizer_of(original).backend.encode(wide).ids
