"""A folder with Mistral's tekken.json and no tokenizer.json, against tiktoken, which mistral-common runs it with."""

import base64
import json

import pytest
import tiktoken

from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.registry.downloads import choose_files
from batching.text.tokenizer import Tokenizer
from tests.support.files import TINY, variant
from tests.support.gguf import SAMPLE
from tests.support.server import serve

SPECIAL, VOCABULARY = 24, 384
PATTERN = r"[^\r\n\p{L}\p{N}]?\p{Lu}*\p{Ll}+|\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TINY_TOKENIZER = Tokenizer(open_source(TINY))
MERGED = [TINY_TOKENIZER.piece(token) for token in range(VOCABULARY) if token not in TINY_TOKENIZER.added_tokens]
PIECES = [bytes([byte]) for byte in range(256)] + [piece for piece in MERGED if len(piece) > 1]


def tekken_folder(folder, **keys):
    config = {"pattern": PATTERN, "default_vocab_size": VOCABULARY, "default_num_special_tokens": SPECIAL}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(PIECES)]
    variant(folder, tekken={"config": config, "vocab": vocab} | keys)
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    return folder


def test_its_tokens_are_tiktoken_s_after_the_special_ones(tmp_path):
    ranks = {piece: rank for rank, piece in enumerate(PIECES[: VOCABULARY - SPECIAL])}
    assert len(ranks) < len(PIECES), "some must be left out"
    reference = tiktoken.Encoding("tekken", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    tokenizer = Tokenizer(open_source(tekken_folder(tmp_path / "m")))
    for text in SAMPLE, b"".join(MERGED).decode(errors="ignore"):
        tokens = tokenizer.with_bos(tokenizer.encode(text))
        assert tokens == (1, *(SPECIAL + rank for rank in reference.encode(text)))
        assert tokenizer.backend.decode(tokens) == text
    assert tokenizer.encode("[INST][TOOL_CONTENT]<SPECIAL_20>") == (3, 19, 20)


def test_it_is_served_with_its_own_special_tokens_and_mistral_s_template(tmp_path):
    names = "<unk>", "<s>", "[INST]", "[/INST]", "</s>", "[SYSTEM_PROMPT]"
    listed = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    folder = tekken_folder(tmp_path / "m", special_tokens=listed)
    assert "tekken.json" in choose_files("repo", [path.name for path in folder.iterdir()], "")[0]
    with serve(folder) as server:
        [choice] = server.chat("Hi", logit_bias={4: 100}, max_tokens=3).choices
        tokens = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()["tokens"]
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    assert (tokens[:2], tokens[-1]) == ([1, 2], 3)


def test_a_damaged_one_is_named(tmp_path):
    folder = tekken_folder(tmp_path / "m")
    (folder / "tekken.json").write_text(json.dumps({"vocab": []}))
    with pytest.raises(ModelError, match=r"Cannot read .*tekken\.json"):
        open_source(folder).tokenizer()
