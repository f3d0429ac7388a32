"""Fill-in-the-middle (FIM) prompts, which ask for the text between a prefix and a suffix."""

from batching.errors import InvalidRequest
from batching.text.prompt import Prompt
from batching.text.template import ChatTemplate
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import RawPrompt

_PREFIX = "prefix"
_SUFFIX = "suffix"
# A model gets the first format whose markers are all in its vocabulary.
_FORMATS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # CodeLlama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
    ("<｜fim▁begin｜>", _PREFIX, "<｜fim▁hole｜>", _SUFFIX, "<｜fim▁end｜>"),  # DeepSeek
)
_MARKERS = {part for format in _FORMATS for part in format} - {_PREFIX, _SUFFIX}
# A middle ends as a file does, which a chat model's own end tokens may not cover.
_FILE_ENDS = {"<|endoftext|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>"}
_FILE_ENDS |= {"<|file_sep|>", "<file_sep>", "<|file_separator|>"}
_NEVER_MERGED = "☺"  # no token holds it together with what follows


def infill_prompt(prefix: RawPrompt, suffix: str, tokenizer: Tokenizer, template: ChatTemplate | None) -> Prompt:
    """A Go template that reads .Suffix comes before the formats that are known by their markers."""
    token_ids: dict[str, int] = {}
    for name in _MARKERS | _FILE_ENDS:
        token = tokenizer.backend.token_to_id(name)
        if token is not None:
            token_ids[name] = token

    tokens: list[int] = []
    if template and template.infill and isinstance(prefix, str):
        tokens += tokenizer.encode(template.infill(prefix, suffix))
    else:
        for part in _find_format(set(token_ids)):
            if part == _PREFIX:
                tokens += tokenizer.encode(prefix) if isinstance(prefix, str) else prefix
            elif part == _SUFFIX:
                tokens += _encode_mid_text(suffix, tokenizer)
            else:
                tokens.append(token_ids[part])
    return Prompt(tokenizer.with_bos(tokens), end_tokens=frozenset(token_ids.values()))


def _find_format(known_markers: set[str]) -> tuple[str, ...]:
    for format in _FORMATS:
        if _MARKERS.intersection(format) <= known_markers:
            return format
    raise InvalidRequest(
        "suffix: This model cannot fill in the middle: its vocabulary has no tokens for that, "
        "and it has no Go template with .Suffix.",
        "suffix",
    )


def _encode_mid_text(text: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Encodes without the space that some tokenizers put in front of a text."""
    adds_space = tokenizer.piece(tokenizer.sample_word[0]).startswith(b" ")
    lead = _NEVER_MERGED if adds_space else ""
    return tokenizer.encode(lead + text)[len(tokenizer.encode(lead)) :]
