"""Each family and RoPE scaling against transformers, on a chunked prompt longer than the original context."""

import json
import random

import pytest
import torch

from tests.support import families
from tests.support.direct import load, logits_at, random_model, reference_logits, reference_model, relative_error

LENGTH, ENDS = 160, [37, 38, 39, 110, 158, 159, 160]
PROMPT = random.Random(0).choices(range(384), k=LENGTH)
ORIGINAL = {"original_max_position_embeddings": 64}


def rope(kind, context=256, **parameters):
    return {"max_position_embeddings": context, "rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


CASES = {
    "llama": ("llama", rope("default", 64)),
    "llama tied with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama linear": ("llama", rope("linear", 64, factor=4.0)),
    "llama dynamic": ("llama", rope("dynamic", 64, factor=4.0)),
    "llama llama3": ("llama", rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "llama yarn": ("llama", rope("yarn", factor=4.0, **ORIGINAL)),
    "llama yarn tuned": (
        "llama",
        rope("yarn", factor=4.0, beta_fast=8, mscale=1.2, mscale_all_dim=0.5, truncate=False, **ORIGINAL),
    ),
    "llama longrope": (
        "llama",
        rope("longrope", short_factor=[1.1] * 8, long_factor=[1.0 + n / 2 for n in range(8)], factor=4.0, **ORIGINAL),
    ),
    "mistral windowed": ("mistral", {"sliding_window": 24, "head_dim": 32, **rope("default", 64)}),
    "mistral": ("mistral", {"sliding_window": None, **rope("default", 64)}),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "qwen2 windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, **rope("yarn", factor=4.0, **ORIGINAL)}),
}


def error_against(reference, folder, **settings):
    expected = reference_logits(reference_model(reference), PROMPT)[[end - 1 for end in ENDS]]
    runner = load(folder, max_seq_len=LENGTH, allow_untrained_context=True, **settings)
    return relative_error(logits_at(runner, PROMPT, ENDS), expected)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    model_type, config = CASES[case]
    folder = random_model(tmp_path, model_type, **config)
    assert error_against(folder, folder) < 1e-4


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 1e-4), ("bfloat16", 0.05), ("float16", 0.01)])
def test_sharded_16_bit_files_run_in_fp32_unless_told_otherwise(stored, dtype, tolerance, tmp_path):
    folder = random_model(tmp_path, "llama", stored, shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert tolerance / 1000 < error_against(folder, folder, dtype=dtype) < tolerance


def test_a_config_in_the_older_form_gives_the_same_logits(tmp_path):
    new, old = (random_model(tmp_path / name, "llama", **rope("linear", factor=2.0, rope_theta=500.0)) for name in "ab")
    config = json.loads((old / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    (old / "config.json").write_text(
        json.dumps(config | {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}})
    )
    assert error_against(new, old) < 1e-4


def test_rope_alpha_and_scale_mean_what_they_do_in_exllamav2(tmp_path):
    stretched = random_model(tmp_path / "a", "llama", **rope("linear", factor=1.5, rope_theta=1e4 * 2.5 ** (16 / 14)))
    plain = random_model(tmp_path / "b", "llama", **rope("default"))
    assert error_against(stretched, plain, rope_alpha=2.5, rope_scale=1.5) < 1e-4
    assert error_against(stretched, plain) > 0.01


@pytest.mark.parametrize(
    ("case", "wrapped"),
    [(case, False) for case in families.CASES]
    + [(case, True) for case, (model_type, _) in families.CASES.items() if model_type in families.WRAPPERS],
)
def test_hybrids_windows_and_experts_match_transformers(case, wrapped, tmp_path):
    expected = reference_logits(families.family_model(tmp_path, case, wrapped), PROMPT)[[end - 1 for end in ENDS]]
    assert relative_error(logits_at(load(tmp_path), PROMPT, ENDS), expected) < 1e-4
