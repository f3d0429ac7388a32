import pytest

from tests.registry.support import Command


@pytest.fixture
def create(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return Command(tmp_path / "r.json", capsys)
