import pytest

from tests.support.server import serve
from tests.support.vision import vision_model
from tests.support.vision_reference import Reference


@pytest.fixture(scope="package")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, Reference(vision_model(folder), folder)


@pytest.fixture(scope="package")
def seeing(qwen):
    """With the default settings."""
    with serve(qwen[0]) as server:
        yield server
