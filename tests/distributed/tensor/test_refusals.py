import json

import pytest

from batching.errors import BatchingError, ModelError
from batching.registry.catalog import Catalog
from batching.registry.support import check_config
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.server.service import Service, listen
from batching.settings import Loading, ModelSettings, ServerSettings
from tests.support.direct import describe
from tests.support.files import TINY

CONFIG = json.loads((TINY / "config.json").read_bytes())


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({}, {"tensor_parallel": 3}, "--tensor-parallel 3 cannot divide its 4 attention heads"),
        ({"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32}, {}, "its 3 key-value heads"),
        ({"intermediate_size": 511}, {}, "its 511 feed-forward columns"),
        ({"model_type": "gpt2"}, {}, "through transformers, where --tensor-parallel does not work"),
        ({}, {"kernels": "exllamav2"}, "rules out --kernels exllamav2"),
        ({}, {"lora_ranks": 16}, "rules out adapters, and so --lora-ranks"),
    ],
)
def test_the_small_files_tell_what_cannot_be_divided(changes, settings, words):
    with pytest.raises(ModelError, match=words):
        check_config(CONFIG | changes, Loading(**{"tensor_parallel": 2} | settings))


def test_an_adapter_is_refused(tmp_path):
    with pytest.raises(ModelError, match="--tensor-parallel rules out adapters"):
        describe(TINY, tensor_parallel=2, lora=str(tmp_path))


def test_preloading_is_refused(tmp_path):
    settings = ServerSettings(model=str(TINY), port=0, preload=(TINY.name,))
    catalog = Catalog(tmp_path / "registry.json", ModelSettings(tensor_parallel=2), settings.model)
    with pytest.raises(BatchingError, match=r"--preload would put .* and --tensor-parallel rules out sleep"):
        Service(catalog, TorchBackend(Device()), settings, listen(settings)).run()
