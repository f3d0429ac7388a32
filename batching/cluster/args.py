"""The application's `args`, which every replica gets."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError

from batching.errors import BatchingError
from batching.registry.paths import default_registry, expand
from batching.settings import SINGLE_MODEL_SETTINGS, ModelSettings, Record, ServerSettings, explain_all

_INSTEAD = {
    **dict.fromkeys(("host", "port"), "Set it in http_options."),
    **dict.fromkeys(("model", "preload"), "List models in user_config.models; each loads with its first request."),
    **dict.fromkeys(SINGLE_MODEL_SETTINGS, "Give it to one entry of user_config.models."),
    "api_key": "Ray would write it to its log. Use key_file or BATCHING_API_KEY.",
    "shutdown_grace": "Set a deployment's graceful_shutdown_timeout_s.",
}


class _Own(Record):
    registry: str | None = None
    spill_margin: int = Field(16, ge=0)


@dataclass(frozen=True, slots=True)
class Setup:
    settings: ServerSettings
    flags: ModelSettings
    given_registry: str | None
    spill_margin: int

    @classmethod
    def read(cls, arguments: dict[str, Any]) -> Self:
        if misplaced := arguments.keys() & _INSTEAD.keys():
            raise BatchingError(f"args: {min(misplaced)} does not apply to a cluster. {_INSTEAD[min(misplaced)]}")
        taken = ServerSettings.model_fields.keys() | _Own.model_fields.keys()
        try:
            flags = ModelSettings(**{name: value for name, value in arguments.items() if name not in taken})
            own = _Own.model_validate(arguments)
            return cls(ServerSettings.model_validate(arguments), flags, own.registry, own.spill_margin)
        except ValidationError as error:
            raise BatchingError(f"args: {explain_all(error)}") from None

    @property
    def registry(self) -> Path:
        """On the machine that asks."""
        return expand(self.given_registry).absolute() if self.given_registry else default_registry()

    def start_logging(self) -> None:
        """Ray gathers what a replica writes to stderr."""
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("batching").setLevel(logging.DEBUG if self.settings.verbose else logging.INFO)
