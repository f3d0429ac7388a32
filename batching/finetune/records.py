"""The records of files, jobs and events, as they are stored."""

import logging
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from batching.finetune.disk import replacing
from batching.settings import explain_all
from batching.types.training import Hyperparameters

log = logging.getLogger(__name__)

Status = Literal["validating_files", "queued", "running", "paused", "succeeded", "failed", "cancelled"]


class StoredRecord(BaseModel):
    version: Literal[1] = 1
    id: str
    created_at: float = Field(default_factory=time.time)


class StoredFile(StoredRecord):
    tenant: str
    filename: str
    purpose: str
    bytes: int


class Event(StoredRecord):
    level: Literal["info", "warn", "error"] = "info"
    message: str
    data: dict[str, Any] | None = None  # a step's metrics


class Job(StoredRecord):
    tenant: str
    model: str
    fingerprint: str | None = None  # of the model's weights
    stamp: int | None = None  # of the model's files, in jobs that were stored without a fingerprint
    name: str  # of the result
    training_file: str
    validation_file: str | None
    hyperparameters: Hyperparameters
    metadata: dict[str, str] | None
    status: Status = "validating_files"
    total_steps: int = 0
    total_examples: int | None = None
    trained_tokens: int | None = None
    finished_at: int | None = None
    error: dict[str, str | None] | None = None
    result_files: list[str] = []
    checkpoints: list[dict[str, Any]] = []
    is_merge_outdated: bool = False  # its merged model holds the base that it has been moved from

    @property
    def is_active(self) -> bool:
        """It has work left, and does it unasked."""
        return self.status in ("validating_files", "queued", "running")

    @property
    def result_file(self) -> str:
        """Its id is the job's own, so that a job that is interrupted at its end leaves only one."""
        return self.id.replace("ftjob", "file", 1)


S = TypeVar("S", bound=StoredRecord)


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


def write_records(path: Path, records: Iterable[StoredRecord]) -> None:
    with replacing(path) as draft:
        draft.write_text("".join(f"{record.model_dump_json()}\n" for record in records), encoding="utf-8")


def read_records(kind: type[S], paths: Iterable[Path]) -> Iterator[S]:
    for path in paths:
        try:
            content = path.read_bytes()
        except FileNotFoundError:  # the server that holds the store has just deleted it
            continue
        for line in filter(None, content.splitlines()):
            try:
                yield kind.model_validate_json(line)
            except ValidationError as error:
                log.warning("A record in %s is damaged, or from a later release: %s", path, explain_all(error))
