import pytest

from tests.support.pipeline import references_on_numbered_gpus


@pytest.fixture(autouse=True)
def stand_in_kernels():
    with references_on_numbered_gpus():
        yield
