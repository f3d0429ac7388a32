"""Add, list and remove the tenants in a key file. A running server follows it at once."""

import argparse
import re
import secrets
import sys

from batching.api.key_file import NAME_PATTERN, Tenant, editing_tenants, hash_key, read_tenants
from batching.cli.flags import fail
from batching.errors import BatchingError
from batching.registry.paths import expand


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=expand, help="The file that the server's --key-file names.")
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help="Print a new tenant's key, which is not stored.")
    add.add_argument("name")
    add.add_argument("--model", action="append", help="A name that it may use; repeat for several. By default all.")
    add.add_argument("--admin", action="store_true", help="It may load and unload, and sees everyone's requests.")
    actions.add_parser("remove", help="Revoke a tenant's key.").add_argument("name")
    actions.add_parser("list", help="Print each tenant, and what it may use.")
    given = parser.parse_args(argv)
    try:
        {"add": _add, "remove": _remove, "list": _list}[given.action](given)
    except BatchingError as error:
        fail(error)


def _add(given: argparse.Namespace) -> None:
    if not re.fullmatch(NAME_PATTERN, given.name):
        raise BatchingError(f"{given.name!r} is no tenant's name. Use letters, digits and _ . @ -")
    key = f"sk-{secrets.token_hex(32)}"
    models = given.model and tuple(name.strip() for each in given.model for name in each.split(","))
    with editing_tenants(given.file) as tenants:
        if given.name in tenants:
            raise BatchingError(f"{given.name} has a key already. For a new one, remove the tenant and add it again.")
        tenants[given.name] = Tenant(sha256=hash_key(key), admin=given.admin, models=models)
    print(f"The key of {given.name}, which cannot be shown again:", file=sys.stderr)
    print(key)


def _remove(given: argparse.Namespace) -> None:
    with editing_tenants(given.file) as tenants:
        if not tenants.pop(given.name, None):
            raise BatchingError(f"{given.file} has no tenant {given.name!r}. It has: {', '.join(tenants) or 'none'}.")


def _list(given: argparse.Namespace) -> None:
    for name, tenant in read_tenants(given.file).items():
        models = "all models" if tenant.models is None else ", ".join(tenant.models) or "no model"
        print(f"{name:<20} {'admin' if tenant.admin else 'tenant':<7} {models}")


if __name__ == "__main__":
    main()
