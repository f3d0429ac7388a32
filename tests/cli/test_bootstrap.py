"""The bootstrap, with stand-ins for the driver and for the environment's pip."""

import sys

import pytest

from batching import bootstrap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has two builds of torch")

# Like pip, it keeps any installed torch, unless one version is asked for.
PIP = """#!/bin/sh
cd "$(dirname "$0")/.."
echo "$*" >> calls
version=lib/python3/site-packages/torch/version.py
case "$*" in
    *uninstall*) rm $version ;;
    *+cpu*) echo "cuda: Optional[str] = None" > $version ;;
    *) [ -e offline ] && exit 1; [ -e $version ] || echo "cuda: Optional[str] = $(cat offered)" > $version ;;
esac
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    for folder in ("bin", "lib/python3/site-packages/torch"):
        (tmp_path / folder).mkdir(parents=True)
    python = tmp_path / "bin/python"
    python.write_text(PIP)
    python.chmod(0o755)
    (tmp_path / "offered").write_text("'13.0'")
    monkeypatch.setattr(bootstrap, "ENVIRONMENT", tmp_path)
    monkeypatch.setattr(bootstrap, "PYTHON", str(python))
    return tmp_path


@pytest.fixture
def install(environment, monkeypatch):
    def calls_with(cuda, *extras):
        (environment / "calls").write_text("")
        monkeypatch.setattr(bootstrap, "driver_cuda", lambda: cuda)
        bootstrap.install(list(extras))
        return (environment / "calls").read_text()

    return calls_with


@pytest.mark.parametrize("cuda", [12, 13])
def test_the_cpu_build_is_replaced_once_when_a_gpu_appears(cuda, install):
    assert install(None) and bootstrap.torch_build() == "cpu"
    assert not install(None)
    calls = install(cuda)
    assert bootstrap.torch_build() == "gpu" and f".[cu{cuda}]" in calls and ("/cu128" in calls) == (cuda == 12)
    assert not install(cuda)


def test_so_it_is_where_the_gpu_extra_was_installed_beside_it(install, environment):
    install(13)
    bootstrap.pip(bootstrap.CPU_TORCH)
    assert install(13) and bootstrap.torch_build() == "gpu"


def test_the_gpu_build_stays_while_the_driver_is_away(install):
    install(13)
    assert install(None, "test") and bootstrap.torch_build() == "gpu"


def test_a_replacement_that_failed_is_taken_up_again(install, environment):
    install(None)
    (environment / "offline").touch()
    with pytest.raises(SystemExit, match="pip failed"):
        install(13)
    (environment / "offline").unlink()
    assert install(None) and bootstrap.torch_build() == "cpu"


def test_sources_with_only_the_cpu_build_are_named(install, environment):
    (environment / "offered").write_text("None")
    with pytest.raises(SystemExit, match="gave torch's CPU build"):
        install(13)
