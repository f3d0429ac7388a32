"""The application's `args` in cluster.yaml."""

import pytest

from batching.cluster.args import ClusterArgs
from batching.errors import BatchingError


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"port": 1}, "http_options"),
        ({"lora": "x"}, "one entry"),
        ({"api_key": "x"}, "key_file"),
        ({"tempo": 1}, "tempo"),
        ({"max_n": 0}, "max_n"),
    ],
)
def test_wrong_args_are_refused(given, words):
    with pytest.raises(BatchingError, match=words):
        ClusterArgs.parse(given)
