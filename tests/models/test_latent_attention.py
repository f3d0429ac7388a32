"""What DeepSeek-V3 and GLM-4.7-Flash need beyond the checks of test_more_families.py."""

import numpy as np
import pytest

from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.ops.kernels import REFERENCE_KERNELS
from batching.registry.support import check_config
from batching.settings import Loading
from tests.support import gguf
from tests.support.direct import load, logits_at, reference_logits, relative_error
from tests.support.families import family_model
from tests.support.files import MODELS, recorded

PROMPT = list(range(100, 140))
ENDS = [20, *range(31, 41)]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Without the bottleneck before the queries, as in Moonlight."""
    folder = tmp_path_factory.mktemp("deepseek_v3")
    expected = reference_logits(family_model(folder, "deepseek_v3", q_lora_rank=None), PROMPT)
    return folder, expected[[end - 1 for end in ENDS]]


@pytest.mark.parametrize(
    ("settings", "token_bytes", "tolerance"),
    [({}, 4 * (32 + 16), 1e-4), ({"cache_8bit": True, "load_in_8bit": True}, 32 + 16 + 8, 0.1)],
)
def test_the_c_kernels_cache_only_a_latent_and_a_rotary_key(deepseek, settings, token_bytes, tolerance, caplog):
    folder, expected = deepseek
    runner = load(folder, **settings)
    assert relative_error(logits_at(runner, PROMPT, ENDS), expected) < tolerance
    assert runner.slot_bytes == [16 * 2 * token_bytes]
    [heads] = runner.caches.pools
    assert heads.kv_token_bytes(4, runner.capacity.cache_bits) == token_bytes
    assert runner.kernels.attend is not REFERENCE_KERNELS.attend and runner.graphs.replays
    assert "SLOW PATH" not in caplog.text


def test_an_early_gguf_file_with_one_kv_b(tmp_path):
    def joined(tensors):
        for layer in range(2):
            (keys, kind), (values, _) = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
            whole = np.concatenate([keys.transpose(0, 2, 1), values], axis=1).reshape(-1, 32)
            tensors[f"blk.{layer}.attn_kv_b.weight"] = whole, kind
        return tensors

    keys = {"key_length_mla": None, "value_length_mla": None, "key_length": 48, "value_length": 48, "head_count_kv": 4}
    keys = {f"deepseek2.attention.{name}": value for name, value in keys.items()}
    path = gguf.rewrite(MODELS / "families/deepseek_v3.gguf", tmp_path / "early.gguf", keys, joined)
    reference = recorded("families/deepseek_v3")
    found = logits_at(load(path), reference["input_ids"].tolist(), gguf.ENDS)
    assert relative_error(found, reference["logits"]) < 1e-4


def test_a_4_bit_cache_is_refused(deepseek):
    with pytest.raises(ModelError, match="--cache-4bit does not work with latent attention"):
        check_config(open_source(deepseek[0]).config, Loading(cache_4bit=True))
