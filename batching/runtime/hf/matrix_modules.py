"""Finds the modules of a network of transformers that a checkpoint's quantized matrices belong to."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.ops.quantized import Matrix

_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?:\d+\.(?:gate|up|down)_proj|(?P<stack>(?:gate_up|down)_proj))")


class Parameter(NamedTuple):
    """A Parameter is where transformers would load a stored tensor."""

    name: str
    is_converted: bool  # it is not just renamed, but split, joined or reordered

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


class ParameterFinder:
    """A ParameterFinder applies transformers' own rules for the names in an architecture's files."""

    def __init__(self, meta_network: Any) -> None:
        rules = get_model_conversion_mapping(meta_network)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = meta_network.base_model_prefix
        self.parameters = meta_network.state_dict()

    def find(self, stored_name: str) -> Parameter | None:
        """None for a tensor that the network has no place for, such as a draft head's."""
        for renamings, converters in (self._renamings, self._converters), ([], []):
            name, converter = rename_source_key(stored_name, renamings, converters, self._prefix, self.parameters)
            if name in self.parameters:
                return Parameter(name, converter is not None)
        return None


class MatrixModules(NamedTuple):
    """MatrixModules say what becomes of each matrix. Their keys are our checkpoint's names."""

    linears: dict[str, str]  # to the network's name of the module
    experts: dict[str, str]  # likewise
    others: dict[str, Parameter]  # those that no matmul of ours can stand in for

    def covers(self, tensor_name: str) -> bool:
        """Whether a tensor is a part of one of its linear layers or experts."""
        if expert := _EXPERT.match(tensor_name):
            return expert["experts"] in self.experts or expert[0] in self.linears
        return any(tensor_name[: dot.start()] in self.linears for dot in re.finditer(r"\.", tensor_name))


def find_matrix_modules(
    meta_network: Any, finder: ParameterFinder, checkpoint: SafetensorsCheckpoint, weights: Iterable[str]
) -> MatrixModules:
    """`weights` names the one tensor of each matrix that holds its weights, such as `….q_proj.qweight`."""
    found = MatrixModules({}, {}, {})
    for tensor_name in weights:
        name = tensor_name.rpartition(".")[0]
        expert = _EXPERT.fullmatch(name)
        if expert and expert["experts"] in found.experts:
            continue
        stored_name = checkpoint.headers[tensor_name].name
        if expert and expert["stack"]:
            parameter = finder.find(f"{stored_name.rpartition('.experts.')[0]}.experts.{expert['stack']}")
        else:
            parameter = finder.find(f"{stored_name.rpartition('.')[0]}.weight")
        if parameter is None:
            continue
        module = meta_network.get_submodule(parameter.module)
        if expert and _is_plain_experts(module, is_stacked=bool(expert["stack"]), is_converted=parameter.is_converted):
            found.experts[expert["experts"]] = parameter.module
        elif _is_plain_linear(module) and not parameter.is_converted:
            found.linears[name] = parameter.module
        else:
            found.others[name] = parameter
    return found


def _is_plain_linear(module: nn.Module) -> bool:
    """A subclass may compute more, as some routers do. Falcon's does not."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def _is_plain_experts(module: Any, is_stacked: bool, is_converted: bool) -> bool:
    if not hasattr(module, "has_gate") or (is_stacked and (is_converted or module.is_transposed)):
        return False
    has_only_matrices = all(name.endswith(("_proj", "_proj_bias")) for name, _ in module.named_parameters())
    return has_only_matrices and module.is_concatenated and not getattr(module, "has_post_expert_norm", False)


class Conv1DCheckpoint(SafetensorsCheckpoint):
    """A Conv1DCheckpoint also reads the unquantized matrices that GPT-2's Conv1D stores as [inputs, outputs]."""

    transposed: frozenset[str] = frozenset()

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        if name not in self.transposed:
            return super().matrix(name, inputs, outputs)
        weight = self.read(f"{name}.weight", inputs, outputs)
        return lambda device: weight.T.contiguous()
