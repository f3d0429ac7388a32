"""Where things are, in a checkout and in an installed copy."""

import os
import re
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parents[1]
_IS_CHECKOUT = not (_PACKAGE / "templates").is_dir()  # the wheel carries the templates inside the package

TEMPLATES = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "templates"
STATIC = TEMPLATES.with_name("static")
WSL_DRIVES = Path("/mnt")


def expand(path: str | Path) -> Path:
    """Unlike Path.expanduser, this leaves an unknown ~user as it is, to be reported as missing."""
    windows_path = re.fullmatch(r"([A-Za-z]):[\\/]+(.*)", str(path))
    if windows_path and os.name != "nt":
        drive, rest = windows_path.groups()
        return WSL_DRIVES / drive.lower() / rest.replace("\\", "/")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve(path: Path) -> Path:
    """A file that is a link stays one: its name leads to a model's other parts, and its target's may not."""
    try:
        return path.parent.resolve() / path.name if os.path.isfile(path) else path.resolve()  # noqa: PTH113
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a NUL; it is then reported as missing
        return path.absolute()


def default_registry() -> Path:
    folder = _PACKAGE.parent / "models" if _IS_CHECKOUT else platformdirs.user_data_path("batching")
    return folder / "registry.json"
