"""Mistral's tekken.json, rebuilt with the tokenizers library. transformers' converter would bring torch."""

import base64
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from batching.checkpoint.byte_level import CHARACTER_OF_BYTE

TEKKEN_FILE = "tekken.json"
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Files up to version 7 need not list theirs.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def tekken_tokenizer(tekken: dict[str, Any]) -> Tokenizer:
    """The special tokens come first. The file lists more ordinary ones than the model has room for."""
    config = tekken["config"]
    special_tokens = _special_tokens(tekken)
    entries = tekken["vocab"][: config["default_vocab_size"] - len(special_tokens)]
    pieces = [base64.b64decode(each["token_bytes"]).decode("latin-1").translate(CHARACTER_OF_BYTE) for each in entries]
    ids = {token: token_id for token_id, token in enumerate(pieces, len(special_tokens))}
    merges = _merges(ids)
    ids |= {token: token_id for token_id, token in enumerate(special_tokens)}

    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in special_tokens])
    bos = NAMED_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, ids[bos])])
    return tokenizer


def _special_tokens(tekken: dict[str, Any]) -> list[str]:
    named = dict(enumerate(_EARLY_SPECIAL_TOKENS))
    if listed := tekken.get("special_tokens"):
        named = {each["rank"]: each["token_str"] for each in listed}
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(tekken["config"]["default_num_special_tokens"])]


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins whichever two neighbours make the token with the lowest id."""
    merges = []
    for token in ids:
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                merges.append((token[:cut], token[cut:]))
    return merges
