from concurrent.futures import ThreadPoolExecutor

import pytest

from batching.registry.store import Entry
from tests.support.files import edit_weights, register, variant
from tests.support.gated import GatedBackend


@pytest.fixture
def backend():
    backend = GatedBackend()
    yield backend
    backend.steps.allow(None)
    backend.loads.allow(None)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def registry(tmp_path):
    def always(token):
        def edit(tensors):
            # Every position has the same embedding, and only one token's logit answers to it.
            for name in [
                name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight", "head.weight"))
            ]:
                tensors[name].zero_()
            tensors["model.embed_tokens.weight"].fill_(1)
            tensors["lm_head.weight"][token] = tensors["model.norm.weight"]

        return edit

    path = tmp_path / "registry.json"
    for created, (name, token) in enumerate([("a", 67), ("b", 68)], 100):
        register(path, name, Entry(model_dir=edit_weights(variant(tmp_path / name), always(token)), created=created))
    return path
