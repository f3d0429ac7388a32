"""Tenants and their keys."""

import io
from contextlib import redirect_stdout

from batching.cli import keys

ADMIN_KEY = "the/admin's+key="


def add_tenant(file, *arguments):
    with redirect_stdout(io.StringIO()) as printed:
        keys.main([str(file), "add", *arguments])
    return printed.getvalue().strip()


def bearer(key):
    return {"authorization": f"Bearer {key}"}
