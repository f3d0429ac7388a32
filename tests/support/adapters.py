"""Adapters that PEFT writes, and its logprobs to compare with."""

import asyncio
import copy
import dataclasses

import torch

from batching.checkpoint.gguf.checkpoint import GgufCheckpoint
from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.source import open_source
from batching.registry.store import Entry
from batching.settings import Sampling
from batching.types.request import Request
from tests.support.direct import reference_logits
from tests.support.files import register

PROMPT = tuple(range(9, 46))


def dequantized(path):
    """transformers' model, with the weights of a file in any format."""
    from transformers import AutoConfig, AutoModelForCausalLM

    source = open_source(path)
    checkpoint = SafetensorsCheckpoint(source) if path.is_dir() else GgufCheckpoint(source)
    config = {key: value for key, value in source.config.items() if key != "quantization_config"}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(checkpoint.read(name, *parameter.shape))
    return model


def adapted(base, folder, **config):
    """Saves a random adapter, and returns PEFT's model with it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(sum(folder.name.encode()))
    config = {"r": 16, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | config
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**config)).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def family_of(registry, path, base, **adapters):
    """Registers `path` as base, with these adapters. Returns the reference for each name."""
    register(registry, "base", Entry(model_dir=path))
    for name in adapters:
        register(registry, name, Entry(model_dir=registry.parent / name, parent="base"))
    return {"base": base} | {name: adapted(base, registry.parent / name, **each) for name, each in adapters.items()}


def start_all(server, names, prompt=PROMPT, tokens=5, scored=True):
    """In one turn of the event loop. The future holds each reply's tokens, and the logprobs of the prompt and it."""

    async def one(model):
        request = Request(model, prompt, Sampling(temperature=0), 0, tokens, frozenset(), top_logprobs=0)
        request = dataclasses.replace(request, prompt_logprobs=0) if scored else request
        deltas = [delta async for delta in server.engine.generate(request)]
        scores = [each.chosen for delta in deltas for each in (*delta.prompt_logprobs, *delta.logprobs)]
        return [*prompt, *(token for delta in deltas for token in delta.tokens)], torch.tensor(scores)

    async def together():
        return await asyncio.gather(*map(one, [await server.engine.describe(name) for name in names]))

    return asyncio.run_coroutine_threadsafe(together(), server.loop)


def error_of(reference, tokens, scores):
    expected = reference_logits(reference, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    return float((expected[-len(scores) :] - scores).abs().max())


def assert_match(references, names, started, tolerance):
    """And that no other reference would have passed."""
    for name, reply in zip(names, started.result(), strict=True):
        errors = {each: error_of(reference, *reply) for each, reference in references.items()}
        assert [each for each, error in errors.items() if error < tolerance] == [name], (name, errors)
