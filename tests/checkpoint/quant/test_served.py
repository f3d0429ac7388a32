"""NVFP4 and EXL3 through the server, and in the shards of tensor parallelism."""

import shutil

import pytest
import torch

from batching.distributed.tensor.weights import ShardCheckpoint
from batching.layers.sharding import ShardPlan
from batching.ops.matmul.base import inputs_of
from tests.support.files import MODELS, TINY, recorded, variant
from tests.support.matrices import of_type
from tests.support.server import serve

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["exl3-moe", "nvfp4-modelopt-moe"])
def test_a_batch_of_prompts_gets_the_reference_tokens(name, tmp_path):
    folder = variant(tmp_path / "m", MODELS / "formats" / name)
    for path in TINY.glob("tokenizer*"):
        shutil.copy(path, folder)
    reference = recorded(f"formats/{name}")
    ends = [3, 17, 24]
    with serve(folder, dtype="float32") as server:
        body = {"prompt": [reference["input_ids"][:end].tolist() for end in ends], "max_tokens": 1, "temperature": 0}
        reply = server.http.post("/v1/completions", json=body | {"model": server.model, "logprobs": 0}).json()
    found = [choice["logprobs"]["token_logprobs"][0] for choice in reply["choices"]]
    expected = reference["logits"].log_softmax(1).amax(1)[[end - 1 for end in ends]]
    assert found == pytest.approx(expected.tolist(), abs=0.01)


class OneExpert:
    """A OneExpert is a checkpoint that has only this."""

    formats = frozenset({"exl3"})

    def __init__(self):
        self.matrix = of_type("EXL3_MUL1_3", 192, 256)

    def experts(self, name, count, inputs, outputs):
        return lambda device: [self.matrix]


def test_a_rank_gets_its_inputs_or_its_outputs_of_an_exl3_expert():
    whole, plan = OneExpert(), ShardPlan(ranks=2, rank=1)
    plan.split_outputs("up", 192)
    shard = ShardCheckpoint(whole, plan)
    [up] = shard.experts("up", 1, 256, 96)(CPU)
    [down] = shard.experts("down", 1, 128, 192)(CPU)
    assert inputs_of(down) == 128
    torch.testing.assert_close(up.dequantize(), whole.matrix.dequantize()[:, 96:])
    torch.testing.assert_close(down.dequantize(), whole.matrix.dequantize()[128:])
