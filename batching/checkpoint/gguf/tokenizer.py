"""The tokenizer that a GGUF file carries, rebuilt with the tokenizers library."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from batching.errors import ModelError

log = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_MODELS = "gpt2", "llama", "gemma4", "bert", "t5"
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file names one end token, where generation_config.json listed several. Like llama.cpp, we know the rest by text.
_TURN_ENDS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<end_of_utterance>", "<|end|>", "<|eot|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
# In some vocabularies these are ordinary text. All but the first mark where a code model's file ends.
_ENDS_IF_CONTROL = (
    "</s>",
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(letters: str, number: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True, slots=True)
class _Splitting:
    patterns: tuple[str, ...]  # applied one after the other
    nfc: bool = False
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # where the file does not say


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default gpt-2 phi-2 olmo": _Splitting((_GPT2,)),
        "smollm starcoder refact command-r": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen megrez": _Splitting((_words(r"\p{L}", r"\p{N}"),), nfc=True),
        "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
        "tekken pixtral": _Splitting((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
        "gpt-4o llama4": _Splitting((_cased_words(f"{_ENDINGS}?", r"\p{N}{1,3}"),), whole_words=True),
    }.items()
    for name in names.split()
}


class GgufVocabulary:
    def __init__(self, metadata: dict[str, Any], size: int | None = None) -> None:
        """Ollama lists image tokens past the `size` of the embeddings."""
        self._keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._tokens: list[str] = self._keys["tokens"][:size]
        self._types = list(self._keys.get("token_type") or [_NORMAL] * len(self._tokens))
        self._model, self._pre = self._keys["model"], self._keys.get("pre", "default")
        if self._model not in _MODELS or (self._model == "gpt2" and self._pre not in _SPLITTINGS):
            name = self._pre if self._model == "gpt2" else self._model
            raise ModelError(f"Its tokenizer, {name!r}, is not supported. Download the safetensors original instead.")
        # Early Gemma 4 files wrongly say no.
        self.adds_bos: bool = self._model == "gemma4" or self._keys.get(
            "add_bos_token", self._model != "gpt2" or _SPLITTINGS[self._pre].adds_bos
        )
        self._numbers = {token: number for number, token in enumerate(self._tokens)}
        self.named_tokens = {name: self._tokens[n] for key, name in _NAMED.items() for n in self._stated(key)}
        self._correct_types()
        self.end_tokens = self._end_tokens()
        self.suppressed_tokens: list[int] = list(self._keys.get("suppress_tokens", ()))

    def tokenizer(self, origin: Path) -> Tokenizer:
        builders = {"gpt2": lambda: self._byte_level(origin), "bert": self._word_pieces, "t5": self._unigram}
        tokenizer = builders.get(self._model, self._sentence_pieces)()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
                for token, kind in zip(self._tokens, self._types, strict=False)
                if token and kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        # Under aliases, since the template's syntax cannot spell every token.
        ends = [{"id": end, "ids": ids, "tokens": [self._tokens[n] for n in ids]} for end, ids in self._ends().items()]
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A eos", special_tokens=ends)
        return tokenizer

    def _ends(self) -> dict[str, list[int]]:
        """The tokens, if any, that go around a text."""
        if self._model == "bert":  # whatever the file says; the key is spelled that way
            return {
                "bos": self._stated("cls", "bos")[:1] or [self._numbers["[CLS]"]],
                "eos": self._stated("seperator")[:1] or [self._numbers["[SEP]"]],
            }
        adds_eos = self._keys.get("add_eos_token", self._model == "t5")
        return {"bos": self._stated("bos") if self.adds_bos else [], "eos": self._stated("eos") if adds_eos else []}

    def _stated(self, *kinds: str) -> list[int]:
        numbers = (self._keys.get(f"{kind}_token_id", -1) for kind in kinds)
        return [number for number in numbers if 0 <= number < len(self._tokens)]

    def _known(self, *texts: str) -> set[int]:
        return {self._numbers[text] for text in texts if text in self._numbers}

    def _reasoning_ends(self) -> set[int]:
        """In Harmony and in Solar's variant of it, <|end|> closes the reasoning, and the answer follows."""
        return self._known("<|end|>") if self._known("<|return|>", "<|flush|>") else set()

    def _correct_types(self) -> None:
        """Some files give an end token the type of text, which would be shown, and split in a prompt."""
        for number in self._known(*_TURN_ENDS) - self._reasoning_ends():
            self._types[number] = _CONTROL
        if self._known("<|tool_response>"):  # to Gemma 4, </s> is an HTML tag
            for number in self._known("</s>"):
                self._types[number] = _USER_DEFINED if self._types[number] == _USER_DEFINED else _NORMAL

    def _end_tokens(self) -> list[int]:
        by_text = {number for number in self._known(*_TURN_ENDS, *_ENDS_IF_CONTROL) if self._types[number] == _CONTROL}
        stated = self._stated("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
        return sorted({*by_text, *stated, *self._keys.get("eos_token_ids", ())} - self._reasoning_ends())

    def _listed_merges(self) -> list[tuple[str, str]]:
        return [(merge[: (gap := merge.index(" ", 1))], merge[gap + 1 :]) for merge in self._keys["merges"]]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the piece with the highest score."""
        known, scores = self._numbers, self._keys.get("scores") or [0] * len(self._tokens)
        best_first = sorted(range(len(self._tokens)), key=scores.__getitem__, reverse=True)
        return [
            (piece[:cut], piece[cut:])
            for piece in (self._tokens[number] for number in best_first if self._types[number] == _NORMAL)
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in known and piece[cut:] in known
        ]

    def _byte_level(self, origin: Path) -> Tokenizer:
        if self._pre == "default":
            log.warning(
                "%s does not say how its tokenizer splits words, so it gets GPT-2's rule, and REPLIES MAY BE WORSE. "
                "Download a file that llama.cpp converted recently.",
                origin,
            )
        splitting = _SPLITTINGS[self._pre]
        tokenizer = Tokenizer(models.BPE(self._numbers, self._listed_merges(), ignore_merges=splitting.whole_words))
        if self._keys.get("normalizer.nfc", splitting.nfc):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _word_pieces(self) -> Tokenizer:
        """The file marks the pieces that start a word, where WordPiece marks the others."""
        pieces = {}
        for number, (token, kind) in enumerate(zip(self._tokens, self._types, strict=False)):
            is_whole = token[0] == "▁" or kind == _CONTROL or token[0] + token[-1] == "[]"
            pieces[token.removeprefix("▁") if is_whole else f"##{token}"] = number
        tokenizer = Tokenizer(models.WordPiece(pieces, unk_token=self.named_tokens.get("unk_token", "[UNK]")))
        lowercase, strip = self._keys.get("normalizer.lowercase", True), self._keys.get("normalizer.strip_accents")
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        return tokenizer

    def _unigram(self) -> Tokenizer:
        scored = list(zip(self._tokens, self._keys["scores"], strict=False))
        tokenizer = Tokenizer(models.Unigram(scored, self._types.index(_UNKNOWN)))
        if table := self._keys.get("precompiled_charsmap"):
            tokenizer.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        tokenizer.decoder = decoders.Metaspace()
        return tokenizer

    def _sentence_pieces(self) -> Tokenizer:
        merges = self._listed_merges() if self._model == "gemma4" else self._scored_merges()
        unknown = self.named_tokens.get("unk_token")
        tokenizer = Tokenizer(models.BPE(self._numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        # Ollama's Gemma files do not say that they have none.
        prefixed = self._keys.get(
            "add_space_prefix", not self._keys.get("general.architecture", "").startswith("gemma")
        )
        scheme = self._keys.get("metaspace.prepend_scheme", "always") if prefixed else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)
        return tokenizer
