"""Uploaded files, and the results of jobs."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from batching.errors import NotFound
from batching.finetune.disk import DRAFT_SUFFIX, append, publish, recover, remove, run_to_end
from batching.finetune.quota import Quota
from batching.finetune.records import StoredFile, new_id, read_records, write_records
from batching.types.caller import current_caller


@dataclass(frozen=True, slots=True)
class Draft:
    """It is a file that is still being written."""

    id: str
    tenant: str
    path: Path

    def write(self, content: bytes) -> None:
        """It blocks. The file is closed in between, so a slow client holds no descriptor."""
        append(self.path, content)


class Files:
    """It keeps each file's content under its id, and its record beside that."""

    def __init__(self, folder: Path, quota: Quota) -> None:
        self.folder, self._quota = folder, quota
        self._files: dict[str, StoredFile] = {}

    def read(self) -> list[StoredFile]:
        """From the disk. It blocks."""
        return list(read_records(StoredFile, self.folder.glob("*.json")))

    def reset(self, files: Iterable[StoredFile]) -> None:
        self._files = {}
        for file in files:
            self._list(file)

    def recover(self) -> None:
        """Removes the uploads that a crash has cut short. It blocks."""
        recover(self.folder)
        for path in self.folder.glob("file-*"):
            if not path.suffix and not path.with_suffix(".json").exists():
                remove(path)

    def path(self, file_id: str) -> Path:
        return self.folder / file_id

    def exists(self, file_id: str) -> bool:
        return file_id in self._files

    def visible(self) -> list[StoredFile]:
        """To the caller, newest first."""
        files = (file for file in self._files.values() if current_caller().may_see(file.tenant))
        return sorted(files, key=lambda file: -file.created_at)

    def get(self, file_id: str) -> StoredFile:
        file = self._files.get(file_id)
        if not (file and current_caller().may_see(file.tenant)):
            raise NotFound(f"No file has the id {file_id!r}. Upload it to /v1/files, and use the id that comes back.")
        return file

    @asynccontextmanager
    async def drafting(self, tenant: str, file_id: str | None = None) -> AsyncIterator[Draft]:
        """Nothing is left of the draft, unless it is added."""
        file_id = file_id or new_id("file")
        draft = Draft(file_id, tenant, self.folder / (file_id + DRAFT_SUFFIX))
        try:
            yield draft
        finally:
            if not self.exists(file_id):
                await self.delete(file_id, tenant)

    def reserve(self, draft: Draft, size_bytes: int) -> None:
        self._quota.reserve(draft.tenant, draft.id, size_bytes, "file")

    async def add(self, draft: Draft, filename: str, purpose: str) -> StoredFile:
        def write() -> StoredFile:
            draft.write(b"")  # an empty upload has written nothing
            size_bytes, path = draft.path.stat().st_size, self.path(draft.id)
            file = StoredFile(id=draft.id, tenant=draft.tenant, filename=filename, purpose=purpose, bytes=size_bytes)
            publish(draft.path, path)
            write_records(path.with_suffix(".json"), [file])
            return file

        file = await run_to_end(write)
        self._list(file)
        return file

    async def delete(self, file_id: str, tenant: str) -> None:
        def erase() -> None:
            for suffix in (".json", "", DRAFT_SUFFIX):
                remove(self.path(file_id + suffix))

        self._files.pop(file_id, None)  # first, so that no job is made with it meanwhile
        self._quota.release(tenant, file_id)
        await run_to_end(erase)

    def _list(self, file: StoredFile) -> None:
        self._files[file.id] = file
        self._quota.record(file.tenant, file.id, file.bytes)
