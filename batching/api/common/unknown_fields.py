"""Fields that a route does not read. One that is known to change the reply is refused, and any other is logged."""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from batching.errors import InvalidRequest

log = logging.getLogger(__name__)

# Each with the values that switch it off.
_SAMPLERS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "smoothing_factor", "skew"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("tfs", "tfs_z"), (1, 0)),
    "repetition_decay": (0,),
    "dynamic_temperature": (False,),
    "do_sample": (True,),
    "adaptive_target": (-0.01, -1, 0),
}
# Those of other servers, and those that only some of this one's routes read.
_FEATURES: dict[str, tuple[Any, ...]] = {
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


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    if warn_once.cache_info().currsize < 1024:  # or one body's invented fields could fill the disk
        log.warning("%s", message)


def log_ignored(kind: str, name: str) -> None:
    warn_once(f"Requests have the {kind} {name[:80]!r}, which this server ignores.")


def review(unread: Mapping[str, Any], kind: str = "field") -> None:
    for name, value in unread.items():
        off_values = _SAMPLERS.get(name, _FEATURES.get(name))
        if off_values is None:
            log_ignored(kind, name)
        elif value not in (*off_values, *map(str, off_values), "", [], {}):
            lack = "This server lacks that sampler" if name in _SAMPLERS else "This route does not support that"
            way_out = f"Set it to {json.dumps(off_values[0])}, or leave it out" if off_values else "Leave it out"
            raise InvalidRequest(f"{name}: {lack}. {way_out}.", name)
