"""Loads one rank's shard of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.distributed.tensor.group import TensorParallelGroup
from batching.distributed.tensor.shard import Shard
from batching.errors import ModelError
from batching.layers.linear import Linear
from batching.layers.sharding import OutputShard, ShardPlan
from batching.layers.specs import Projections
from batching.layers.weight_loader import WeightLoader
from batching.ops import trellis
from batching.ops.ggml import block_size
from batching.ops.matmul.base import outputs_of
from batching.ops.quantized import Matrix, QuantizedMatrix
from batching.runtime.load_plan import LoadPlan


def shard_load_plan(load_plan: LoadPlan, shard: Shard) -> LoadPlan:
    """The plan that loads one rank's shard, from that of the whole model."""
    ropes = {shard.heads[heads]: rope for heads, rope in load_plan.ropes.items()}
    checkpoint = ShardCheckpoint(load_plan.checkpoint, shard.plan)
    return replace(load_plan, config=shard.config, ropes=ropes, checkpoint=checkpoint)


class ShardCheckpoint:
    """A ShardCheckpoint gives one rank's part of each tensor, except for the dense row-parallel matrices.

    `ShardLoader` splits those, since how they can be split depends on their format.
    """

    def __init__(self, whole: Checkpoint, plan: ShardPlan) -> None:
        self.whole = whole
        self.plan = plan
        self.formats = whole.formats

    def __contains__(self, name: str) -> bool:
        return name in self.whole

    def read(self, name: str, *shape: int) -> Tensor:
        module = name.removesuffix(".weight").removesuffix(".bias")
        if shard := self.plan.column_parallel.get(module):
            output_axis = 1 if ".experts." in name else 0
            whole_shape = list(shape)
            if whole_shape:
                whole_shape[output_axis] = shard.total
            return self.whole.read(name, *whole_shape).index_select(output_axis, torch.tensor(shard.kept))
        tensor = self.whole.read(name, *shape)
        if module in self.plan.row_parallel and self.plan.rank > 0:
            tensor.zero_()  # the sum over the ranks must hold the bias only once
        return tensor

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        shard = self.plan.column_parallel.get(name)
        if shard is None:
            return self.whole.matrix(name, inputs, outputs)
        decode = self.whole.matrix(name, inputs, shard.total)
        return lambda device: _select_outputs(decode(device), shard)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        if shard := self.plan.column_parallel.get(name):
            decode = self.whole.experts(name, count, inputs, shard.total)
            return lambda device: [_select_outputs(piece, shard) for piece in decode(device)]

        def select_inputs(piece: Matrix) -> Matrix:
            if reason := _why_inputs_cannot_split(piece, inputs):
                raise ModelError(f"--tensor-parallel {self.plan.ranks} cannot divide the inputs of {name}: {reason}.")
            return _select_inputs(piece, self.plan.rank, inputs)

        decode = self.whole.experts(name, count, inputs * self.plan.ranks, outputs)
        return lambda device: [select_inputs(piece) for piece in decode(device)]


@dataclass(frozen=True, kw_only=True)
class ShardLoader(WeightLoader):
    """A ShardLoader builds the row-parallel linear layers, with the all-reduce that follows them."""

    group: TensorParallelGroup

    def linear(self, projections: Projections) -> Linear:
        checkpoint = self.checkpoint
        assert isinstance(checkpoint, ShardCheckpoint)
        inputs, outputs = projections
        name, width = next(iter(outputs.items()))
        if name not in checkpoint.plan.row_parallel:
            return super().linear(projections)

        group = self.group
        decode = checkpoint.whole.matrix(name, inputs * group.ranks, width)
        matrix = self.context.on_device(partial(decode, self.target.device))
        bias = self._read_bias(outputs)
        if _why_inputs_cannot_split(matrix, inputs):
            partial_sum = self._split_by_outputs(matrix, inputs, width, bias)
        else:
            partial_sum = self.build_linear(
                [lambda device: _select_inputs(matrix, group.rank, inputs)], inputs, [width], bias
            )
        if checkpoint.plan.row_parallel[name]:
            return Linear(lambda x: group.all_reduce(partial_sum(x)), inputs)
        return partial_sum

    def _split_by_outputs(self, matrix: Matrix, inputs: int, width: int, bias: Tensor | None) -> Linear:
        """Any format can be split by outputs. A rank then needs all inputs, which costs an all-gather.

        The other ranks' outputs are zeros, so the result is still a partial sum.
        """
        group = self.group
        start = width * group.rank // group.ranks
        stop = width * (group.rank + 1) // group.ranks
        shard = OutputShard(width, list(range(start, stop)))
        local = self.build_linear(
            [lambda device: _select_outputs(matrix, shard)], inputs * group.ranks, [stop - start], None
        )

        def matmul(x: Tensor) -> Tensor:
            all_inputs = local.arrange(group.all_gather(x))
            return F.pad(local(all_inputs), (start, width - stop))

        return Linear(matmul, inputs, bias=None if bias is None else self.keep(bias))


def _select_outputs(matrix: Matrix, shard: OutputShard) -> Matrix:
    """Of each expert, if the matrix holds several."""
    expert_starts = torch.arange(outputs_of(matrix) // shard.total) * shard.total
    chosen = (expert_starts[:, None] + torch.tensor(shard.kept)).flatten()
    return matrix[chosen] if isinstance(matrix, Tensor) else matrix.columns(chosen)


def _why_inputs_cannot_split(matrix: Matrix, count: int) -> str | None:
    """None if it can be split after every `count` inputs."""
    if isinstance(matrix, Tensor):
        return None
    if matrix.order is not None or (isinstance(matrix.stored, tuple) and len(matrix.runs) > 1):
        return "they are stored out of order, as by act-order or EXL2"
    if matrix.trellis:
        unit = trellis.BLOCK
    elif matrix.blocks:
        unit = block_size(matrix.blocks.type_name)[0]
    else:
        run = matrix.runs[0]
        has_groups = run.group_size < run.rows
        unit = max(32, run.group_size) if has_groups else 32
    if count % unit:
        return f"they are quantized {unit} at a time, and a rank would get {count}"
    return None


def _select_inputs(matrix: Matrix, rank: int, count: int) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[:, rank * count : (rank + 1) * count].contiguous()
    if matrix.trellis:
        return QuantizedMatrix(matrix.trellis.rows(rank * count, (rank + 1) * count), None)
    if blocks := matrix.blocks:
        data = blocks.data.chunk(blocks.inputs // count, dim=1)[rank].contiguous()
        return QuantizedMatrix(replace(blocks, data=data, inputs=count), None)

    run = matrix.runs[0]

    def select_rows(tensor: Tensor) -> Tensor:
        if len(tensor) == 1:  # per-channel scales serve every rank
            return tensor
        return tensor.chunk(run.rows // count)[rank].contiguous()

    selected = replace(run.map(select_rows), group_size=min(run.group_size, count))
    return QuantizedMatrix((selected,), None)
