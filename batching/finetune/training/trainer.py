"""PEFT's LoRA on transformers' model, whose matrices are the matmuls that serve requests."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.finetune.training.meta_model import meta_network, open_checkpoint
from batching.finetune.training.quantized_linear import Packed
from batching.finetune.training.saving import save_tensors
from batching.layers.decoder import Decoder
from batching.layers.moe import MoE, ParallelMoE
from batching.layers.projections import projections, targeted
from batching.layers.specs import MoESpec
from batching.ops.kernels import Kernels
from batching.runtime.device import Device
from batching.types.model import ModelInfo
from batching.types.training import LOGITS_AT_ONCE, Example, Hyperparameters, Score, TrainingLimits

_UNTAUGHT = -1
_MOST_GRADIENT_NORM = 1.0
_MOMENTS = "exp_avg", "exp_avg_sq"


class LoraTrainer:
    def __init__(
        self,
        model: ModelInfo,
        decoder: Decoder,
        kernels: Kernels,
        device: Device,
        chosen: Hyperparameters,
        room: TrainingLimits,
        state: Path,
    ) -> None:
        self._decoder, self._device, self._chosen, self._room = decoder, device, chosen, room
        self._packed = Packed(device, decoder.embeddings.dtype, room)
        # Gradients would vanish in float16.
        self._dtype = torch.bfloat16 if device.capability >= (8, 0) else torch.float32
        source = open_source(model.weights.path)
        network = meta_network(source.config)
        self._body: Any = network.get_decoder()
        self._stand_ins: list[nn.Module] = []
        self._connect(kernels)
        self._fill(open_checkpoint(source))

        prefix = next(name for name, module in network.named_modules() if module is self._body)
        leaves = sorted({name.rpartition(".")[2] for name in targeted(decoder.config, chosen.target_modules)})
        self._config = peft.LoraConfig(
            r=chosen.lora_rank,
            lora_alpha=int(chosen.lora_alpha) if chosen.lora_alpha % 1 == 0 else chosen.lora_alpha,  # type: ignore[arg-type]
            lora_dropout=chosen.lora_dropout,
            # A vision tower has projections of the same names.
            target_modules=leaves if prefix == "model" else rf"{re.escape(prefix)}\..*\.({'|'.join(leaves)})",
            task_type="CAUSAL_LM",
        )
        adapted = peft.get_peft_model(network, self._config).named_parameters()
        self._lora = {name.replace(".default", ""): tensor for name, tensor in adapted if tensor.requires_grad}
        self._config.base_model_name_or_path, self._config.inference_mode = str(model.weights.path), True
        for module in self._stand_ins:
            module._parameters.clear()
        self._body.gradient_checkpointing_enable({"use_reentrant": False})

        self._saved = load_file(state) if state.exists() else {}
        self.step = int(self._saved.get("step", 0))
        dice = torch.Generator().manual_seed(chosen.seed)
        for name, tensor in self._lora.items():
            if self._saved:
                tensor.data.copy_(self._saved[name])
            elif "lora_A" in name:  # as PEFT does, but with a generator that no other thread draws from
                nn.init.kaiming_uniform_(tensor, a=5**0.5, generator=dice)

    def start(self) -> None:
        self._body.to(self._device.torch)
        self._optimizer = torch.optim.AdamW(self._lora.values(), weight_decay=self._chosen.weight_decay)
        for name, tensor in self._lora.items() if self.step else ():
            moments = {kind: self._saved[f"{name}.{kind}"].to(tensor.device, copy=True) for kind in _MOMENTS}
            self._optimizer.state[tensor] = {"step": torch.tensor(float(self.step)), **moments}
        self._saved = {}

    def update(self, examples: Sequence[Example], learning_rate: float) -> Score:
        self._optimizer.zero_grad()
        gpus = [self._device.torch] if self._device.torch.type == "cuda" else []
        # By itself, autograd would launch a GPU's backward pass from a thread of its own.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), torch.random.fork_rng(gpus):
            torch.manual_seed(self._chosen.seed + self.step)  # a resumed job drops out the same units
            score = self._score(examples, learns=True)
        if not nn.utils.clip_grad_norm_(self._lora.values(), _MOST_GRADIENT_NORM).isfinite():
            raise ModelError(f"The gradients of step {self.step + 1} are not finite. Lower the learning rate.")
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self.step += 1
        return score

    def evaluate(self, examples: Sequence[Example]) -> Score:
        return self._score(examples, learns=False)

    def snapshot(self) -> None:
        tensors = {"step": torch.tensor(self.step), **self._lora}
        for name, tensor in self._lora.items() if self.step else ():
            state = self._optimizer.state[tensor]
            tensors |= {f"{name}.{kind}": state.get(kind, torch.zeros_like(tensor)) for kind in _MOMENTS}
        self._saved = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def save_state(self, file: Path) -> None:
        save_tensors(self._saved, file, {"version": "1"})

    def save_adapter(self, folder: Path) -> None:
        self._config.save_pretrained(str(folder))
        tensors = {name: self._saved[name] for name in self._lora}
        save_tensors(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    def close(self) -> None:
        """Does not wait for the garbage collector, which may have frozen the modules."""
        self._packed.dequantized.clear()
        for tensor in self._body.parameters():
            tensor.grad, tensor.data = None, tensor.new_empty(0)
        vars(self).clear()

    def _connect(self, kernels: Kernels) -> None:
        """The modules keep their classes, by which PEFT knows them, and get another `forward`."""
        decoder, packed, dtype = self._decoder, self._packed, self._dtype
        forwards: dict[str, Any] = {}
        for _, widths in projections(decoder.config):
            forwards |= packed.projections(decoder.linears[tuple(widths)], widths)
        for spec, block in zip(decoder.config.blocks, decoder.blocks, strict=True):
            if isinstance(spec, MoESpec) and isinstance(block, MoE | ParallelMoE):
                forwards[f"{spec.name}.experts"] = partial(packed.experts, spec, block.units.gate_up, block.units.down)
        per_layer = decoder.layer_inputs and decoder.layer_inputs.embeddings
        for name, table in {
            "model.embed_tokens": decoder.embeddings,
            "model.embed_tokens_per_layer": per_layer,
        }.items():
            if table:
                forwards[name] = lambda x, table=table: (
                    table(x.flatten().int(), kernels).unflatten(0, x.shape).to(dtype)
                )
        for name, forward in forwards.items():
            module = self._body.get_submodule(name.removeprefix("model."))
            module.forward = forward
            for leaf, hollow in list(module.named_parameters()):
                setattr(module, leaf, nn.Parameter(torch.zeros(()).expand(hollow.shape), requires_grad=False))
            self._stand_ins.append(module)

    def _fill(self, checkpoint: Checkpoint) -> None:
        """With what is left: norms, routers and the like from the files, and such buffers as RoPE's frequencies."""
        stored = {name: tensor for name, tensor in self._body.state_dict().items() if tensor.is_meta}
        for name, hollow in list(self._body.named_buffers()):
            if name not in stored:
                owner, _, leaf = name.rpartition(".")
                self._body.get_submodule(owner)._buffers[leaf] = torch.empty(hollow.shape, dtype=hollow.dtype)
        for module in self._stand_ins:
            module._is_hf_initialized = True  # type: ignore[assignment]
        self._body.initialize_weights()
        found = {name: checkpoint.read(f"model.{name}", *each.shape).to(self._dtype) for name, each in stored.items()}
        self._body.load_state_dict(found, strict=False, assign=True)

    def _score(self, examples: Sequence[Example], learns: bool) -> Score:
        self._body.train(learns)
        count, totals = sum(len(span) for each in examples for span in each.taught), self._tensor([0.0, 0.0])
        for tokens, targets in self._batches(examples):
            taught = targets != _UNTAUGHT
            states = self._body(input_ids=tokens, use_cache=False).last_hidden_state[taught]
            # Logits are large, so each piece goes back as far as the states before the next one is made.
            loose, rows = states.detach().requires_grad_(learns), LOGITS_AT_ONCE // self._decoder.config.vocabulary
            for piece, wanted in zip(loose.split(rows), targets[taught].split(rows), strict=True):
                totals += self._head(piece, wanted, count)
            if learns:
                states.backward(loose.grad)
        return Score(*totals.tolist())

    def _head(self, states: Tensor, wanted: Tensor, count: int) -> Tensor:
        logits = self._packed.linear(self._decoder.head, states).float()
        if cap := self._decoder.config.logit_cap:
            logits = (logits / cap).tanh() * cap
        loss = F.cross_entropy(logits, wanted, reduction="sum") / count
        if loss.requires_grad:
            loss.backward()
        return torch.stack([loss.detach(), (logits.argmax(dim=1) == wanted).sum() / count])

    def _batches(self, examples: Sequence[Example]) -> Iterator[tuple[Tensor, Tensor]]:
        """Padded on the right, where no token of a causal model looks. The last token is only a target."""
        left = sorted(examples, key=lambda each: -len(each.tokens))
        while left:
            width = len(left[0].tokens) - 1
            rows = min(max(1, self._room.batch_tokens // width), sum(2 * len(each.tokens) > width for each in left))
            batch, left = left[:rows], left[rows:]
            tokens = [[*each.tokens, *[0] * width][:width] for each in batch]
            targets = [[_UNTAUGHT] * width for _ in batch]
            for row, each in zip(targets, batch, strict=True):
                for span in each.taught:
                    row[span.start - 1 : span.stop - 1] = each.tokens[span.start : span.stop]
            yield self._tensor(tokens), self._tensor(targets)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._device.torch)
