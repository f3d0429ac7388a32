from functools import cache

import pytest

from tests.support.chat import Script, model_with_markers


@pytest.fixture(scope="package")
def scripts(tmp_path_factory):
    folder = model_with_markers(tmp_path_factory.mktemp("chat") / "model")
    return cache(lambda template: Script(folder, template))
