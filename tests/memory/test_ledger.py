import dataclasses

import pytest

from batching.errors import ModelError
from batching.memory.ledger import GIB, Ledger, size_cache
from batching.registry.describe import describe_model
from batching.registry.importers.ollama.values import OllamaValues
from batching.types.memory import DeviceDefaults, MemoryCosts
from tests.support.direct import describe
from tests.support.files import TINY

GPU, CPU = DeviceDefaults(2048, 256, None), DeviceDefaults(512, 64, 2 * GIB)


def capacity(defaults, free_gib, token_bytes=128 << 10, **settings):
    ledger = Ledger("the test", int(free_gib * GIB))
    found = size_cache(
        describe(TINY, **{"cache_tokens": None} | settings), MemoryCosts(token_bytes, 1000, 1000), defaults, ledger
    )
    return found, ledger


def test_a_gpu_gives_the_cache_all_that_is_free():
    found, ledger = capacity(GPU, 16)
    assert 0 <= ledger.free_bytes < 16 * (128 << 10)
    assert (found.rows, found.context_tokens) == (256, 2048)


def test_a_cpu_takes_two_gib_or_one_full_context():
    assert capacity(CPU, 16)[0].pages * 16 == 16384
    assert capacity(CPU, 16, max_seq_len=50000, allow_untrained_context=True)[0].pages * 16 == 50000


def test_a_default_context_shrinks_and_leaves_some_of_the_pool_unpromised():
    found, _ = capacity(GPU, 0.125)
    assert (found.context_tokens, found.pages * 16, found.rows) == (880, 992, 3)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [({"max_seq_len": 2048}, "--max-seq-len is 2048"), ({"cache_tokens": 4096}, "0.50 GiB needed.*--cache-tokens")],
)
def test_what_was_asked_for_and_does_not_fit_is_refused(settings, fix):
    with pytest.raises(ModelError, match=fix):
        capacity(GPU, 0.125, **settings)


HYBRID = MemoryCosts(64 << 10, 1000, 1000, state=147 << 20)
WINDOWED = MemoryCosts(80 << 10, 1000, 1000, window_token=800 << 10, window=1024)


def sized(costs, free_gib, own_context=262144, **settings):
    model = describe(TINY, **{"cache_tokens": None} | settings)
    model = dataclasses.replace(model, context_tokens=settings.get("max_seq_len", own_context))
    return size_cache(model, costs, GPU, Ledger("the test", int(free_gib * GIB)))


def test_states_keep_a_quarter_from_the_models_own_context_but_yield_to_one_that_was_asked_for():
    own, asked = sized(HYBRID, 6), sized(HYBRID, 6, max_seq_len=90000)
    assert (own.states, own.rows) == (10, 7) and 70000 < own.pages * 16 < 76000
    assert (asked.states, asked.rows, asked.context_tokens) == (3, 2, 90000)


def test_a_batch_size_that_was_asked_for_gets_its_states_or_is_refused():
    assert sized(HYBRID, 6, max_batch_size=24).states > 24
    with pytest.raises(ModelError, match=r"for the states.*--max-batch-size"):
        sized(HYBRID, 6, max_batch_size=64)


def test_windowed_layers_cost_their_windows_and_not_the_context():
    found = sized(WINDOWED, 6, own_context=32768)
    assert found.context_tokens == 32768 and found.window_pages * 16 < 5 * 1024


def test_a_context_imported_from_ollama_shrinks_as_the_models_own_does():
    model = describe_model("m", TINY, 0, imported=OllamaValues(params={"num_ctx": 1500}))
    contexts = [
        size_cache(model, MemoryCosts(1 << 20, 1, 1), GPU, Ledger("", gib * GIB)).context_tokens for gib in (1, 2)
    ]
    assert contexts[0] < 1024 and contexts[1] == 1500
