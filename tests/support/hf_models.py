"""Small random models that only transformers runs."""

import torch

from tests.support.files import TINY

SIZES = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 2, "max_position_embeddings": 128}
CASES = {
    "gpt2": HEADS,
    "vaultgemma": HEADS | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 48, "sliding_window": 12},
    "mamba": {"state_size": 4},
    "openai-gpt": HEADS,  # has no cache
}


def written(folder, model_type):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | CASES[model_type], tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((TINY / name).read_bytes())
    return folder
