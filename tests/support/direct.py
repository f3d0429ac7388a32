"""A model without the server around it, and transformers to compare it with."""

from dataclasses import replace

import torch

from batching.memory.ledger import Ledger, size_cache
from batching.registry.describe import describe_model
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.settings import ModelSettings, Sampling
from batching.types.request import Request
from batching.types.step import Admission, ScheduledTokens, StepPlan


class InlineContext:
    """An InlineContext is a `LoadContext` that runs the device's jobs on the calling thread."""

    def on_device(self, job):
        return job()

    def report(self, stage, done, total):
        pass


def describe(folder, **settings):
    return describe_model(folder.name, folder, 0, ModelSettings(**{"cache_tokens": 1024} | settings))


def load(folder, backend=None, speculates=False, **settings):
    backend = backend or TorchBackend(Device())
    with torch.no_grad():
        backend.enter_thread()
        model = describe(folder, **settings)
        handle = backend.open(model, backend.free_bytes({}))
        handle.load(InlineContext())
        capacity = size_cache(model, handle.costs, backend.defaults, Ledger("", backend.free_bytes({})))
        return handle.start(replace(capacity, speculates=speculates))


def logits_at(runner, tokens, ends):
    """Run a prompt in chunks that stop at `ends`, and return the logits of each chunk's last token."""
    request = Request(None, tuple(tokens), Sampling(), 0, 1, frozenset())
    pages = tuple(reversed(range(-(-len(tokens) // 16))))
    found, admissions = [], (Admission(0, request, request.prompt, 0, (pages,) * len(runner.capacity.table_pages)),)
    for start, end in zip([0, *ends], ends, strict=False):
        plan = StepPlan(admissions, (ScheduledTokens(0, start, end - start, samples=False),))
        runner.forward(plan)
        runner.sample(plan)
        runner.collect()
        found.append(runner.logits[0].float().cpu().clone())
        admissions = ()
    return torch.stack(found)


def holds_nothing(scheduler):
    return all(len(kind.pool.free_slots) == len(kind.pool.ref_counts) for kind in scheduler.cache.kinds)


def relative_error(found, expected):
    return float((found.float().cpu() - expected.float().cpu()).norm() / expected.float().norm().cpu())


def reference_model(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0]


def shortfall(model, prompt, reply):
    """How far below the reference's best logit the worst token of a reply is."""
    logits = reference_logits(model, [*prompt, *reply[:-1]])[len(prompt) - 1 :]
    return float((logits.max(dim=1).values - logits[range(len(reply)), reply]).max())


def random_model(folder, model_type, dtype=torch.float32, shard_size="1GB", **config):
    """Written by transformers, with norm weights and biases far from their neutral values."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.files import TINY

    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 384}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.12}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | config))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        elif "bias" in name:
            parameter.data.normal_(std=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((TINY / name).read_bytes())
    return folder
