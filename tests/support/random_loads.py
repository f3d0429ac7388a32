"""Random loads on a tiny model of each kind."""

from batching.checkpoint.source import open_source
from batching.models import read_decoder_config
from batching.report.random_load import RandomLoad
from benchmarks.adapters import write_adapter
from tests.support.files import MODELS

# The model, its settings, and the ranks of its adapters.
CASES = {
    "GPTQ with adapters": ("tiny-gptq", {"lora_ranks": 128}, (48, 16, 32)),
    "K-quants with a 4-bit cache": ("gguf/tiny-Q4_K_M.gguf", {"cache_4bit": True}, ()),
    "hybrid with quantized experts": ("gguf/qwen3_5_moe_wide.gguf", {}, ()),
    "hybrid with an MTP head": ("tiny-mtp", {}, ()),
    "short convolutions": ("families/lfm2.gguf", {}, ()),
    "Mamba2 with ungated experts": ("families/nemotron_h_moe.gguf", {}, ()),
    "windows and layer inputs": ("gguf/gemma4.gguf", {}, ()),
    "windows, sinks, experts and an 8-bit cache": ("gguf/gpt_oss.gguf", {"cache_8bit": True}, ()),
    "latent attention": ("families/glm4_moe_lite.gguf", {}, ()),
}


def random_load(case, folder, settings=None, **sizes):
    name, own_settings, ranks = CASES[case]
    config = read_decoder_config(open_source(MODELS / name).config)
    adapters = [folder / f"rank-{rank}" for rank in ranks]
    for adapter, rank in zip(adapters, ranks, strict=True):
        write_adapter(adapter, config, ".", rank)
    settings = {"allow_untrained_context": True} | own_settings | (settings or {})
    return RandomLoad(MODELS / name, settings, adapters, **{"seed": list(CASES).index(case)} | sizes)
