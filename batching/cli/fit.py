"""What fits on devices that nothing else uses, told without torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import psutil

from batching.checkpoint.source import open_source
from batching.distributed.pipeline.partition import fits_whole, plan_split
from batching.distributed.tensor.placement import ranks_devices, ranks_shares
from batching.distributed.tensor.shard import Shard
from batching.errors import ModelError
from batching.memory.choices import ITEM_BYTES, Hardware, choose, choose_dtype, layout_for
from batching.memory.costs import model_costs
from batching.memory.devices import choose_devices
from batching.memory.inventory import take_inventory
from batching.memory.ledger import CPU_DEFAULTS, GIB, GPU_DEFAULTS, Ledger, fit_alone, gpu_budget, size_shares
from batching.memory.weights import transformers_bytes, weight_bytes
from batching.registry.describe import unmet_settings
from batching.registry.encoder import encoder_size, is_encoder
from batching.registry.support import check_support
from batching.settings import ServerSettings
from batching.types.memory import DeviceShare, DeviceSpace, MemoryCosts
from batching.types.model import SLOT_RANKS, ModelInfo
from batching.types.step import PAGE_TOKENS
from batching.vision.checkpoint.find import find_tower
from batching.vision.checkpoint.stored import StoredTower


def describe_fit(
    model: ModelInfo, device: str | None, memory_limit_gib: float | None, gpu_split: tuple[float, ...] = ()
) -> str:
    """Raises if it cannot fit. A limit stands for the device's size, so it may describe another machine's GPU."""
    machine = ServerSettings(device=device, memory_limit=memory_limit_gib, gpu_split=gpu_split)
    return "\n".join([_describe_memory(model, machine), *unmet_settings(model)])


def _describe_memory(model: ModelInfo, machine: ServerSettings) -> str:
    found = _find_devices(machine)
    sites = [site for site, _ in found]
    name, is_gpu, defaults = sites[0].name, sites[0].is_gpu, sites[0].defaults
    ledger = Ledger(name, sites[0].free_bytes)
    source, settings = open_source(model.weights.path), model.weights.settings
    config = check_support(source, settings)
    if is_encoder(source.config):
        encoder = encoder_size(model, source, is_gpu)
        fit = fit_alone(model, encoder.weight_bytes, encoder.costs, defaults, ledger)
        return (
            f"On {name}:\n"
            f"  weights      {_size(encoder.weight_bytes)}\n"
            f"  context      {fit.context_tokens:,} tokens\n"
            f"  concurrency  {fit.rows} inputs, of {fit.step_tokens:,} tokens in all"
        )
    if config is None:
        size = transformers_bytes(source, ITEM_BYTES[choose_dtype(settings, is_gpu, True, False)])
        ledger.grant("weights", size, "Use a smaller model.")
        return f"On {name}: the weights take {_size(size)}. The cache is sized when the model loads."

    inventory, found_tower = take_inventory(source, config, settings), find_tower(model.weights)
    choices = [choose(settings, config, inventory, _hardware(site)) for site in sites]
    if (ranks := settings.tensor_parallel) > 1:
        config = Shard(config, ranks).config

    def weigh(device: int, layers: range) -> tuple[int, MemoryCosts]:
        (site, total_bytes), own = found[device], replace(config, held=layers)
        dtype, families, tables_on_host = choices[device]
        item_bytes = ITEM_BYTES[dtype]
        tower = found_tower if isinstance(found_tower, StoredTower) and own.has_ends else None
        image_bytes = tower.workspace_bytes(item_bytes) if tower else 0
        size = weight_bytes(own, inventory, layout_for(families, item_bytes, site.is_gpu), tables_on_host, tower)
        return size, model_costs(own, model, item_bytes, image_bytes, total_bytes)

    layers = range(len(config.layers))
    shares, unsplit = [whole := DeviceShare(0, layers, *weigh(0, layers))], ""
    if ranks > 1:
        places = ranks_devices(ranks, sum(site.is_gpu for site in sites))
        shares = ranks_shares(places, layers, whole.costs, [whole.weight_bytes] * ranks)
    elif sites[1:] and not fits_whole(model, whole.weight_bytes, whole.costs, sites[0]):
        try:
            shares = plan_split(model, config, sites, weigh)
        except ModelError as error:
            unsplit = f" {error}"
    used = [sites[share.device] for share in shares]
    try:
        fit = size_shares(model, shares, used, alone=True)
    except ModelError as error:
        raise ModelError(f"{error}{unsplit}") from None

    costs = [share.costs for share in shares]
    each, token = sum(c.state + c.window * c.window_token for c in costs), sum(c.cached_token for c in costs)
    adapter_bytes = fit.adapter_slots * sum(c.adapter_slot for c in costs)
    shrunk = f", shrunk from {model.context_tokens:,} to fit" if fit.context_tokens < model.context_tokens else ""
    split = ", ".join(f"{len(share.layers)} on {sites[share.device].name}" for share in shares)
    slow = ", which is slow" * (not used[-1].is_gpu)
    place = f"Split by layers: about {split}{slow}." if shares[1:] else f"On {name}:"
    if ranks > 1:
        place = f"In {ranks} workers, on {' and '.join(site.name for site in used)}:"
    return (
        f"{place}\n"
        f"  weights      {_size(sum(share.weight_bytes for share in shares))}\n"
        f"  cache        {_size(token)} a token{f', and up to {_size(each)} a request' if each else ''}\n"
        f"  adapters     {_size(adapter_bytes)}, for {fit.adapter_slots * SLOT_RANKS} ranks\n"
        f"  context      {fit.context_tokens:,} tokens{shrunk}\n"
        f"  concurrency  {fit.rows} requests, which share {fit.pages * PAGE_TOKENS:,} tokens"
    )


def _hardware(site: DeviceSpace) -> Hardware:
    """Only a load builds the CPU's kernels, so this goes by what they need."""
    compiler = shlex.split(os.environ.get("CC") or "cc")[0]
    can_build = sys.platform == "linux" and platform.machine() == "x86_64" and bool(shutil.which(compiler))
    return Hardware(site.is_gpu, site.free_bytes, has_c_kernels=can_build)


def _find_devices(machine: ServerSettings) -> list[tuple[DeviceSpace, int]]:
    """Each with its size."""
    gpus, found = [] if machine.device == "cpu" else _gpus(), []
    count = len(gpus)
    if machine.gpu_split or (machine.memory_limit and machine.device):  # these describe GPUs that need not be here
        named = (int(index) + 1 for index in re.findall(r"\d+", machine.device or ""))
        count = max(count, 1, len(machine.gpu_split), *named)
    for gpu, limit_gib, note in choose_devices(machine, count, "nvidia-smi lists"):
        if gpu is None:
            size = int(limit_gib * GIB) if limit_gib else psutil.virtual_memory().total
            found.append((DeviceSpace(f"the CPU{note}", False, CPU_DEFAULTS, size), size))
        else:
            name, mib = gpus[gpu] if gpu < len(gpus) else ("a GPU", 0)
            size = int(limit_gib * GIB) if limit_gib else mib << 20
            name += f" ({mib / 1024:.0f} GiB)" * bool(mib) + note
            found.append((DeviceSpace(name, True, GPU_DEFAULTS, gpu_budget(size, 0)), size))
    return found


def _gpus() -> list[tuple[str, int]]:
    """Each one's name and MiB."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        listed = subprocess.run(command + [f"--id={visible}"] * (visible is not None), capture_output=True, check=True)
        return [(name, int(mib)) for name, mib in (line.rsplit(",", 1) for line in listed.stdout.decode().splitlines())]
    return []


def _size(count: int) -> str:
    unit, name = next(((1 << bits, name) for bits, name in ((30, "GiB"), (20, "MiB")) if count >> bits), (1024, "KiB"))
    return f"{count / unit:.1f} {name}"
