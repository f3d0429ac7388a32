import httpx
import pytest

from tests.support.server import PATIENCE_S, serve
from tests.support.status import registry_of
from tests.support.tenants import ADMIN_KEY, add_tenant, bearer


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    """Serves the models `a` and `b`. `bob` may use only `b`, and `root` is an admin."""
    folder = tmp_path_factory.mktemp("shared")
    (file := folder / "keys.json").touch()
    given = {"ann": (), "bob": ("--model", "b:latest"), "root": ("--admin",)}
    held = {name: add_tenant(file, name, *flags) for name, flags in given.items()} | {"admin": ADMIN_KEY}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batching.metrics.status_feed.INTERVAL_S", 0.05)
        with serve("a", registry=registry_of(folder, "a", "b"), key_file=file, api_key=ADMIN_KEY) as server:
            server.key_file, server.keys = file, held
            server.by = {
                name: httpx.Client(base_url=server.url, headers=bearer(key), timeout=PATIENCE_S, trust_env=False)
                for name, key in held.items()
            }
            yield server
            for client in server.by.values():
                client.close()
