"""Constraints under the engine, on models with random weights, which never keep to a format by themselves."""

import asyncio
import pickle
import re

import pytest

from batching.checkpoint.source import open_source
from batching.engine.engine import Engine
from batching.registry.catalog import Catalog
from batching.runtime.backend import TorchBackend
from batching.runtime.device import GPU, Device
from batching.runtime.sampling.constraint import ConstraintState
from batching.settings import ModelSettings, Sampling, ServerSettings
from batching.text.grammars.builder import GrammarBuilder
from batching.text.grammars.formats import compile_format, compile_grammar, grammar_tokenizer
from batching.text.grammars.lazy import ToolCallGrammars, arguments_source, landmark_pattern
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import OutputFormat
from batching.types.request import Constraint, ReasoningMarkers, Request
from tests.support.batches import mixed_prompts
from tests.support.devices import HarshBackend
from tests.support.direct import describe, holds_nothing, random_model
from tests.support.files import TINY
from tests.support.hf_models import written
from tests.support.overlapping import OverlappingBackend
from tests.support.pipeline import CutBackend

TOKENIZER = Tokenizer(open_source(TINY))
ENDS = frozenset({0, 2})
OPENING, CLOSING = TOKENIZER.encode("<think>"), TOKENIZER.encode("</think>")
EXTRA = Sampling(
    temperature=1.5,
    top_p=0.95,
    typical_p=0.9,
    top_n_sigma=3,
    xtc_probability=0.5,
    dry_multiplier=2,
    repetition_penalty=1.3,
    repetition_range=8,
    presence_penalty=1,
)


def regex(pattern):
    return compile_format(OutputFormat("regex", pattern, "regex"), TOKENIZER)


def text_of(tokens):
    return TOKENIZER.backend.decode(tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its vocabulary is padded past the tokenizer's, to no multiple of 8."""
    return random_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=16, num_hidden_layers=1, vocab_size=421)


async def run(folder, backend, asked, speculation="ngram", **settings):
    """`asked` holds a prompt, sampling and constraint for each request."""
    catalog = Catalog(folder / "none.json", ModelSettings(**{"dtype": "float32"} | settings), str(folder))
    engine = Engine(catalog, backend, ServerSettings(speculation=speculation))

    async def reply(seed, prompt, sampling, constraint):
        request = Request(
            model, tuple(prompt), sampling, seed, 60, ENDS, constraint=constraint, dry_breakers=frozenset({5, 999})
        )
        return [token async for delta in engine.generate(request) for token in delta.tokens]

    async with engine.running():
        model = await engine.describe(None)
        replies = await asyncio.gather(*(reply(seed, *each) for seed, each in enumerate(asked)))
        return replies, engine.model_manager.cores[model.weights].scheduler


async def test_constrained_replies_depend_neither_on_neighbours_nor_on_preemption(folder, eager_drafts):
    pattern = "([a-z][0-9]){12}"
    constraints = [
        Constraint(regex(pattern)),
        Constraint(regex(pattern), ReasoningMarkers((), CLOSING, 20)),
        Constraint(min_tokens=40, banned=((7,), (8, 9))),
        None,
    ]
    prompts = mixed_prompts(8, 384, 40)
    asked = [(prompt, EXTRA if n % 3 else Sampling(), constraints[n % 4]) for n, prompt in enumerate(prompts)]
    alone, _ = await run(folder, TorchBackend(Device()), asked, cache_tokens=400, max_batch_size=1)
    crowded, scheduler = await run(folder, HarshBackend(), asked, cache_tokens=160, max_input_len=24)
    assert scheduler.preemptions and crowded == alone and holds_nothing(scheduler)
    for reply in crowded[0::4]:
        assert re.fullmatch(pattern, text_of(reply)) and max(reply) < 384 and reply[-1] in ENDS
    for reply in crowded[1::4]:
        assert tuple(reply[20 : 20 + len(CLOSING)]) == CLOSING
        assert re.fullmatch(f"</think>(\n\n)?{pattern}", text_of(reply[20:]))
    assert all(len(reply) > 40 and 7 not in reply for reply in crowded[2::4])


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
async def test_masks_follow_tokens_that_are_still_in_flight(device, folder):
    constraint, pattern = Constraint(regex("([a-z][0-9]){5}")), "([a-z][0-9]){5}"
    asked = [
        ([5, 6], Sampling(top_k=300, top_p=0.9), constraint),
        ([7], EXTRA, constraint),
        ([8], Sampling(temperature=0), constraint),
    ]
    backend = TorchBackend(GPU(0)) if device == "gpu" else OverlappingBackend()
    replies, _ = await run(folder, backend, asked, cache_tokens=128, dtype="auto")
    assert all(re.fullmatch(pattern, text_of(reply)) and reply[-1] in ENDS for reply in replies)


async def test_a_model_that_transformers_runs_is_constrained_too(tmp_path):
    asked = [([5, 6, 7], sampling, Constraint(regex("[0-9]{4}x"))) for sampling in (Sampling(), EXTRA)]
    replies, _ = await run(written(tmp_path, "gpt2"), TorchBackend(Device()), asked, cache_tokens=128)
    assert all(re.fullmatch("[0-9]{4}x", text_of(reply)) for reply in replies)


def allowed_after(constraint, *pieces):
    """Each piece is text or a token, and must be allowed in its turn."""
    state = ConstraintState(Request(describe(TINY), (1,), Sampling(), 0, None, ENDS, constraint=constraint), constraint)
    tokens = [token for piece in pieces for token in (TOKENIZER.encode(piece) if isinstance(piece, str) else [piece])]

    def allowed(count):
        mask = state.allowed_tokens(count)
        return {each for each in range(384) if mask is None or mask >> each & 1}

    for count, token in enumerate(tokens):
        assert token in allowed(count)
        state.advance(token)
    return allowed(len(tokens))


def ids(*texts):
    return {TOKENIZER.encode(text)[0] for text in texts}


def test_a_reply_may_open_reasoning_or_the_grammar_even_if_both_start_alike():
    constraint = Constraint(regex("<[01]>"), ReasoningMarkers(OPENING, CLOSING))
    assert allowed_after(constraint) == ids("<")
    assert allowed_after(constraint, "<") == ids("0", "1") | {OPENING[1]}
    assert allowed_after(constraint, "<", "0", ">") == ENDS
    assert allowed_after(constraint, *OPENING[:2]) == {OPENING[2]}
    assert allowed_after(constraint, "<think>", "any words") == set(range(384)) - ENDS
    assert allowed_after(constraint, "<think>", "so", "</think>") == ids("<", "\n\n")
    assert allowed_after(constraint, "<think>", "so", "</think>", "\n\n", "<") == ids("0", "1")


def test_a_budget_closes_only_reasoning_that_is_still_open():
    constraint, anything = Constraint(reasoning=ReasoningMarkers(OPENING, CLOSING, 8)), set(range(384))
    assert allowed_after(constraint, "<think>", *[70] * 7) == anything
    assert allowed_after(constraint, "<think>", *[70] * 8) == {CLOSING[0]}
    assert allowed_after(constraint, "<think>", *[70] * 6, *CLOSING[:2]) == {CLOSING[2]}
    assert allowed_after(constraint, "<think>", "</think>", *[70] * 9) == anything
    assert allowed_after(constraint, *[70] * 20) == anything
    # In real vocabularies the ">" of a tag merges with the newlines after it.
    assert allowed_after(constraint, *OPENING[:-1], 71, *[70] * 8) == {CLOSING[0]}
    assert allowed_after(constraint, "<think>", *CLOSING[:-1], 71, *[70] * 9) == anything


def test_a_grammar_may_name_one_of_the_end_tokens():
    constraint = Constraint(compile_grammar('start: "1" <[2]>', TOKENIZER, "tools"))
    assert allowed_after(constraint, "1") == {2}


def test_a_constraint_can_be_pickled():
    constraint = pickle.loads(pickle.dumps(Constraint(regex("[01]"))))
    assert allowed_after(constraint) == ids("0", "1")


def digits_after_a_head():
    """The model may write only x, z and 7. Each "xzxz" opens a call, whose arguments are 7777."""
    source = arguments_source(GrammarBuilder(TOKENIZER), '"7777"')
    landmarks = landmark_pattern("(?P<name>x)zxz", "<think>", "</think>")
    lazy = ToolCallGrammars(landmarks, {b"x": source}, grammar_tokenizer(TOKENIZER), 0, starts_in_reasoning=False)
    return Constraint(allowed=frozenset(ids("x", "z", "7")), lazy_grammar=lazy)


@pytest.mark.parametrize(
    "runner", ["overlapping", "crowded", "pipeline", pytest.param("tensor", marks=pytest.mark.slow)]
)
async def test_a_lazy_grammar_gives_the_same_reply_with_drafts_on_every_runner(runner, tmp_path, eager_drafts):
    folder = random_model(tmp_path, "qwen3", head_dim=16, num_hidden_layers=2, vocab_size=384)
    asked = [(prompt, Sampling(), digits_after_a_head()) for prompt in mixed_prompts(4, 384, 30)]
    expected, _ = await run(folder, TorchBackend(Device()), asked, "off", cache_tokens=400, max_batch_size=1)
    texts = " ".join(text_of(reply) + "7777" for reply in expected)
    assert "xzxz7777" in texts and not re.search("xzxz(?!7777)", texts)

    backend, settings = {
        "overlapping": (OverlappingBackend(), {}),
        "crowded": (HarshBackend(), {"cache_tokens": 160}),
        "pipeline": (CutBackend([Device(), Device()], [1]), {}),
        "tensor": (TorchBackend(Device()), {"tensor_parallel": 2}),
    }[runner]
    replies, _ = await run(folder, backend, asked, **{"cache_tokens": 400} | settings)
    assert replies == expected
