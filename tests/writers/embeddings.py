"""Writes tests/data/embeddings/ with sentence-transformers and llama.cpp. The README there has the command."""

import argparse
import json
import shutil
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModel, BertTokenizer, PreTrainedTokenizerFast

from tests.support.embeddings import FIXTURES, TEXTS
from tests.support.files import ANSWERS, TINY
from tests.writers.gguf import convert
from tests.writers.originals import edit

SIZES = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 64}
# What the converter reads from the config that Nomic publishes.
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0}
NOMIC |= dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False)
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}


def word_pieces():
    words = ["count", "to", "twelve", "one", "two", "three", "cafe", "un", "##know", "##able", "中", *".,:!"]
    letters = [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters]
    return BertTokenizer({piece: number for number, piece in enumerate(pieces)})


def ending_tokenizer():
    """As Qwen3-Embedding's, it closes each text with the end token."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(TINY)
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    end = tokenizer.eos_token, tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    return tokenizer


def save(folder, model_type, tokenizer, pooling, *later, **sizes):
    torch.manual_seed(0)
    network = AutoModel.from_config(AutoConfig.for_model(model_type, **SIZES | sizes))
    for key, tensor in network.state_dict().items():
        if "bias" in key:
            tensor.normal_(std=0.1)
        elif "norm" in key.lower():
            tensor.uniform_(0.5, 1.5)
        tensor.copy_(tensor.half())
    with tempfile.TemporaryDirectory() as plain:
        network.save_pretrained(plain)
        tokenizer.save_pretrained(plain)
        model = SentenceTransformer(modules=[Transformer(plain), Pooling(32, pooling), *later], device="cpu")
        model.save(str(folder), create_model_card=False)
        return model.encode(TEXTS)


def write_unigram(folder):
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*ANSWERS, *ANSWERS.values()]),
            model_writer=file,
            vocab_size=120,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true, "add_eos_token": true}')


def through_llama_cpp(tools, folder, outtype):
    path = FIXTURES / f"{folder.name}.gguf"
    convert(tools.source, folder, path, "--outtype", outtype)
    command = [
        tools.programs / "llama-embedding",
        "-m",
        path,
        "--embd-output-format",
        "array",
        "--no-escape",
        "-t",
        "1",
    ]

    def vector(text):
        printed = b""
        while not printed.rstrip().endswith(b"]]"):  # it sometimes exits before its logger has written all
            printed = subprocess.check_output([*command, "-p", text])
        return json.loads(printed)[0]

    return {path.name: np.array(list(map(vector, TEXTS)), np.float32)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--source", "--programs"):
        parser.add_argument(option, type=Path, required=True)
    tools = parser.parse_args()
    sys.path[:0] = [str(tools.source), str(tools.source / "gguf-py")]
    bert, qwen3 = FIXTURES / "bert", FIXTURES / "qwen3"
    for folder in bert, qwen3:
        shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    heads = {"num_key_value_heads": 1, "head_dim": 16}
    vectors = {
        "bert": save(bert, "bert", word_pieces(), "mean", Dense(32, 24), Normalize(), vocab_size=96),
        "qwen3": save(qwen3, "qwen3", ending_tokenizer(), "lasttoken", **heads),
    }
    edit(qwen3, {"architectures": ["Qwen3ForCausalLM"]})  # as published
    with tempfile.TemporaryDirectory() as scratch:
        bert, nomic, roberta = (Path(scratch, name) for name in ("bert", "nomic-bert", "xlm-roberta"))
        qwen3 = shutil.copytree(qwen3, Path(scratch, "qwen3"))
        edit(qwen3, {"tie_word_embeddings": True})
        save(bert, "bert", word_pieces(), "cls", vocab_size=96)
        save(nomic, "nomic_bert", word_pieces(), "mean", vocab_size=96)
        edit(nomic, NOMIC)
        save(roberta, "xlm-roberta", word_pieces(), "cls", type_vocab_size=1, max_position_embeddings=66)
        write_unigram(roberta)
        edit(roberta, {"unk_token_id": 3})  # as published; llama.cpp would take the end token for it
        for folder, outtype in {bert: "q8_0", nomic: "f16", roberta: "f16", qwen3: "f16"}.items():
            vectors |= through_llama_cpp(tools, folder, outtype)
    save_file(vectors, FIXTURES / "vectors.safetensors")


if __name__ == "__main__":
    main()
