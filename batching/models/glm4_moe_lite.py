"""GLM-4.7-Flash: a small DeepSeek-V3, whose GGUF files have that architecture."""

from batching.layers.specs import DecoderConfig
from batching.models import deepseek_v3
from batching.models.base import Json, LanguageModel

_DEFAULTS = {"n_shared_experts": 1, "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8}


def build_decoder(config: Json) -> DecoderConfig:
    kinds = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (int(config["num_hidden_layers"]) - 1)
    return deepseek_v3.latent_decoder(config, [kind == "dense" for kind in kinds])


FAMILY = [LanguageModel("glm4_moe_lite", build_decoder, _DEFAULTS, training_obstacle=deepseek_v3.training_obstacle)]
