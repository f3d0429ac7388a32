"""Fields that a route does not read. One that is known to change the reply is refused, and any other is logged."""

import json
import logging
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from batching.errors import InvalidRequest
from batching.logs import WarnOnce
from batching.settings import Record

warn_once = WarnOnce(logging.getLogger(__name__))

# Samplers that this server lacks, each with the values that switch it off.
_UNSUPPORTED_SAMPLERS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "smoothing_factor", "skew"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("tfs", "tfs_z"), (1, 0)),
    "repetition_decay": (0,),
    "dynamic_temperature": (False,),
    "do_sample": (True,),
    "adaptive_target": (-0.01, -1, 0),
}
# Likewise, features of other servers, and those that only some of this one's routes read.
_UNSUPPORTED_FEATURES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("images", "image_data", "multi_modal_data", "prompt_embeds", "documents", "audio"), ()),
    **dict.fromkeys(("chat_template", "template", "mm_processor_kwargs", "logits_processors", "structural_tag"), ()),
    **dict.fromkeys(("lora", "lora_path", "tools", "suffix", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message", "return_token_ids"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "token_healing"), (False,)),
    **dict.fromkeys(("logprobs", "top_logprobs"), (0,)),
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "parallel_tool_calls"), (True,)),
    "tool_choice": ("auto",),
    "modalities": (["text"],),
    "truncation_side": (),
    "embed_dtype": ("float32",),
}


class LenientRecord(Record):
    """A LenientRecord accepts fields that it does not declare, unless ignoring one would change the reply."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _check_unknown_fields(self) -> Self:
        check_unknown_fields(self.model_extra or {})
        return self


def check_unknown_fields(fields: Mapping[str, Any], noun: str = "field") -> None:
    for name, value in fields.items():
        if name in _UNSUPPORTED_SAMPLERS:
            _require_off(name, value, _UNSUPPORTED_SAMPLERS[name], "This server lacks that sampler")
        elif name in _UNSUPPORTED_FEATURES:
            _require_off(name, value, _UNSUPPORTED_FEATURES[name], "This route does not support that")
        else:
            log_ignored(noun, name)


def log_ignored(noun: str, name: str) -> None:
    warn_once(f"Requests have the {noun} {name[:80]!r}, which this server ignores.")


def _require_off(name: str, value: Any, off_values: tuple[Any, ...], problem: str) -> None:
    is_empty = value in ("", [], {})
    if is_empty or value in off_values or value in map(str, off_values):
        return
    fix = f"Set it to {json.dumps(off_values[0])}, or leave it out" if off_values else "Leave it out"
    raise InvalidRequest(f"{name}: {problem}. {fix}.", name)
