from functools import cache

import pytest

from tests.support.chat import Script, marked_model


@pytest.fixture(scope="package")
def scripts(tmp_path_factory):
    folder = marked_model(tmp_path_factory.mktemp("chat") / "model")
    return cache(lambda template: Script(folder, template))
