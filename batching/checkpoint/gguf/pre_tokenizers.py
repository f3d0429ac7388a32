"""How each byte-level BPE splits a text into words. A GGUF file holds only the rule's name, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """A PreTokenizer holds what a name implies about a byte-level BPE."""

    patterns: tuple[str, ...]  # each splits the pieces of the one before, and what it does not match is a piece too
    nfc: bool = False
    ignore_merges: bool = False  # a word in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # where the file does not say


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_NEWLINES = r"[\r\n]*"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_HAN_AND_KANA = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"


def _any(*patterns: str) -> str:
    return "|".join(patterns)


def _words(number: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS + _NEWLINES, spaces: str = _SPACES) -> str:
    """GPT-4's rule, of which most others change one part."""
    return _any(_CONTRACTIONS, _WORD_PREFIX + letters, number, symbols, spaces)


def _cased_words(ending: str = f"{_CONTRACTIONS}?", within: str = "") -> str:
    """A capital after a small letter starts a word. `within` narrows both classes of letters."""
    upper = f"[{_UPPER}{within}]"
    lower = f"[{_LOWER}{within}]"
    return _any(f"{_WORD_PREFIX}{upper}*{lower}+{ending}", f"{_WORD_PREFIX}{upper}+{lower}*{ending}")


def _o200k(words: str, number: str) -> str:
    return _any(words, number, rf"{_SYMBOLS}[\r\n/]*", _SPACES)


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_BLANKS}"
_LLAMA3 = _words(_THREE_DIGITS)
_QWEN2 = _words(_DIGIT)
_QWEN35 = _words(_DIGIT, r"[\p{L}\p{M}]+", rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+{_NEWLINES}")
_GPT4O = _o200k(_cased_words(), _THREE_DIGITS)
_TEKKEN = _o200k(_cased_words(ending=""), _DIGIT)
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_JAIS2_SPACES = _any(r"\s*[\r\n]+", *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
_KIMI_K2 = _any(r"\p{Han}+", _cased_words(within=r"&&[^\p{Han}]"), _THREE_DIGITS, _SYMBOLS + _NEWLINES, _SPACES)

_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK_V3 = _any(_DEEPSEEK_V3_WORDS, _PUNCTUATION + _NEWLINES, _SPACES)
_DEEPSEEK_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
# The original lists the letters that have a case, without the few scripts that got theirs after Unicode 13.
_DEEPSEEK_LLM_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{2d00}-\x{2d2d}\x{1d400}-\x{1d7ff}]]+"
_DEEPSEEK_LLM_PUNCTUATION = r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+"
_AFMOE_ASIAN = (
    r"[\x{4e00}-\x{9fff}\x{3400}-\x{4dbf}\x{f900}-\x{faff}\x{3040}-\x{30ff}\x{ff65}-\x{ff9f}\x{2f00}-\x{2fdf}"
    r"\x{e40}-\x{eff}\x{1780}-\x{17ff}\x{1000}-\x{109f}\x{aa60}-\x{aa7f}\x{a9e0}-\x{a9ff}\x{ac00}-\x{d7af}"
    r"\x{1100}-\x{11ff}]+"
)
_YOUTU_ASIAN = _any(
    r"[\x{ac00}-\x{d7a3}\x{3131}-\x{318e}]+",
    r"[\x{ff01}\x{2026}\x{201c}\x{201d}\x{2018}\x{2019}\x{2014}\x{ff1a}\x{ff1b}\x{ff0c}\x{3001}-\x{303f}"
    r"\x{fe30}-\x{fe4f}]+",
    r"[\x{3105}-\x{312f}]+",
    _HAN_AND_KANA,
)

# The names that share a rule, with spaces between them. Models of any architecture may use any of them.
_RULES = {
    "default gpt-2 phi-2 olmo mpt jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert jina-es "
    "jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        adds_bos=True,
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    # After GPT-4
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_QWEN2,), nfc=True),
    "stablelm2 hunyuan solar-open grok-2 kormo f2llmv2 domyn-edge": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True),
    "laguna": PreTokenizer((r"\n+", _QWEN2)),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(f"{_CONTRACTIONS}|"),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), ignore_merges=True),
    "jais-2": PreTokenizer((_words(_THREE_DIGITS, spaces=_JAIS2_SPACES),)),
    "k2-horizon": PreTokenizer((_words(_THREE_DIGITS, r"[\p{L}\p{M}\x{200c}\x{200d}]+"),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN2,)),
    "seed-coder": PreTokenizer((_words(_DIGIT, symbols=_SYMBOLS),)),
    "exaone-moe": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", rf"{_SYMBOLS}[\r\n/]?"),)),
    # After GPT-4o
    "gpt-4o llama4 inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignore_merges=True),
    "kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "tiny_aya cohere2moe": PreTokenizer((_THOUSANDS, _GPT4O)),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_o200k(_cased_words(ending=""), _THOUSANDS),), ignore_merges=True, adds_bos=True),
    "youtu": PreTokenizer((_YOUTU_ASIAN, _o200k(_cased_words(), _DIGIT)), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI_K2,)),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _any(_cased_words(), _PUNCTUATION + _NEWLINES, _SPACES))),
    # After DeepSeek
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_LLM_LETTERS, _DEEPSEEK_LLM_PUNCTUATION, r"\s+\z", _DEEPSEEK_ASIAN, r"\p{N}+")
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    "spark2_5": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, _any(_DEEPSEEK_V3_WORDS, _PUNCTUATION, r"[\r\n]", _BLANKS), _DIGIT)
    ),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_ASIAN, _DEEPSEEK_V3)),
    # A token may span several words.
    "superbpe": PreTokenizer((_THOUSANDS,)),
    "zonos3": PreTokenizer((rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)",)),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
