"""Loads one rank's shard of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.distributed.tensor.group import TensorParallelGroup
from batching.distributed.tensor.shard import Cut, Shard
from batching.errors import ModelError
from batching.layers.linear import Linear
from batching.layers.weight_loader import WeightLoader
from batching.ops.ggml import block_size
from batching.ops.matmul.base import outputs_of
from batching.ops.quantized import Matrix, Quantized
from batching.runtime.load_plan import LoadPlan


def narrowed(load_plan: LoadPlan, shard: Shard) -> LoadPlan:
    ropes = {shard.heads[heads]: rope for heads, rope in load_plan.ropes.items()}
    return replace(load_plan, config=shard.config, ropes=ropes, checkpoint=ShardCheckpoint(load_plan.checkpoint, shard))


class ShardCheckpoint:
    """The tensors of the narrower model. `ShardLoader` sees to the last projection of each dense block."""

    def __init__(self, whole: Checkpoint, shard: Shard) -> None:
        self.whole, self.shard = whole, shard
        self.formats = whole.formats

    def __contains__(self, name: str) -> bool:
        return name in self.whole

    def read(self, name: str, *shape: int) -> Tensor:
        module = name.removesuffix(".weight").removesuffix(".bias")
        if cut := self.shard.cuts.get(module):
            axis = int(".experts." in name)
            whole_shape = (*shape[:axis], cut.total, *shape[axis + 1 :]) if shape else ()
            return self.whole.read(name, *whole_shape).index_select(axis, torch.tensor(cut.kept))
        tensor = self.whole.read(name, *shape)
        return tensor.zero_() if module in self.shard.last and self.shard.rank else tensor  # a sum has one bias

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        if not (cut := self.shard.cuts.get(name)):
            return self.whole.matrix(name, inputs, outputs)
        decode = self.whole.matrix(name, inputs, cut.total)
        return lambda device: _some_outputs(decode(device), cut)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        cut, ranks = self.shard.cuts.get(name), self.shard.ranks
        decode = self.whole.experts(name, count, *((inputs, cut.total) if cut else (inputs * ranks, outputs)))

        def narrow(piece: Matrix) -> Matrix:
            if cut:
                return _some_outputs(piece, cut)
            if obstacle := _obstacle(piece, inputs):
                raise ModelError(f"--tensor-parallel {ranks} cannot divide the inputs of {name}: {obstacle}.")
            return _some_inputs(piece, self.shard.rank, inputs)

        return lambda device: list(map(narrow, decode(device)))


@dataclass(frozen=True, kw_only=True)
class ShardLoader(WeightLoader):
    group: TensorParallelGroup

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        (name, width), group, checkpoint = next(iter(outputs.items())), self.group, self.checkpoint
        assert isinstance(checkpoint, ShardCheckpoint)
        if name not in checkpoint.shard.last:
            return super().linear(inputs, outputs)
        decode = checkpoint.whole.matrix(name, inputs * group.ranks, width)
        matrix, bias = self.context.on_device(partial(decode, self.target.device)), self._bias(outputs)
        if not _obstacle(matrix, inputs):
            summand = self.placed([lambda device: _some_inputs(matrix, group.rank, inputs)], inputs, [width], bias)
        else:
            # Any format can be cut by outputs. A rank then needs all inputs, which costs one more exchange.
            start, stop = (width * rank // group.ranks for rank in (group.rank, group.rank + 1))
            cut = Cut(width, [*range(start, stop)])
            own = self.placed([lambda device: _some_outputs(matrix, cut)], inputs * group.ranks, [stop - start], None)
            kept_bias = None if bias is None else self.keep(bias)
            summand = Linear(
                lambda x: F.pad(own(own.arrange(group.gather(x))), (start, width - stop)), inputs, None, kept_bias
            )
        return Linear(lambda x: group.add_up(summand(x)), inputs) if checkpoint.shard.last[name] else summand


def _some_outputs(matrix: Matrix, cut: Cut) -> Matrix:
    """Of each expert, if it holds several."""
    chosen = (torch.arange(outputs_of(matrix) // cut.total)[:, None] * cut.total + torch.tensor(cut.kept)).flatten()
    return matrix[chosen] if isinstance(matrix, Tensor) else matrix.columns(chosen)


def _obstacle(matrix: Matrix, count: int) -> str | None:
    """Why it cannot be cut after every `count` inputs."""
    if isinstance(matrix, Tensor):
        return None
    if matrix.order is not None or (not matrix.blocks and len(matrix.runs) > 1):
        return "they are stored out of order, as by act-order or EXL2"
    if matrix.blocks:
        unit = block_size(matrix.blocks.type_name)[0]
    else:
        run = matrix.runs[0]
        unit = max(32, run.group_size * (run.group_size < run.rows))
    return f"they are quantized {unit} at a time, and a rank would get {count}" if count % unit else None


def _some_inputs(matrix: Matrix, rank: int, count: int) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[:, rank * count : (rank + 1) * count].contiguous()
    if blocks := matrix.blocks:
        data = blocks.data.chunk(blocks.inputs // count, dim=1)[rank].contiguous()
        return Quantized(replace(blocks, data=data, inputs=count), None)
    run = matrix.runs[0]
    # A table of one row holds the scales of whole channels.
    run = run.map(lambda tensor: tensor.chunk(run.rows // count)[rank].contiguous() if len(tensor) > 1 else tensor)
    return Quantized((replace(run, group_size=min(run.group_size, count)),), None)
