"""/v1/files."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import FileResponse

from batching.api.openai.uploads import UPLOAD_SCHEMA, store_upload
from batching.api.responses import Json
from batching.errors import InvalidRequest
from batching.finetune.disk import explain_disk, is_disk_full
from batching.finetune.jobs import Jobs
from batching.finetune.records import StoredFile
from batching.types.backend import T
from batching.types.caller import current_caller

log = logging.getLogger(__name__)

Limit = Annotated[int, Query(ge=1, le=10_000)]
_UPLOAD_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": UPLOAD_SCHEMA}}}}


def page(
    items: Sequence[T], id_of: Callable[[T], str], gpu: Callable[[T], Json], after: str | None, limit: int
) -> Json:
    ids = list(map(id_of, items)) if after else []
    if after and after not in ids:
        raise InvalidRequest(f"after: Nothing in this list has the id {after!r}.", "after")
    rest = items[ids.index(after) + 1 :] if after else items
    gpus = list(map(gpu, rest[:limit]))
    ends = {"first_id": gpus[0]["id"], "last_id": gpus[-1]["id"]} if gpus else {}
    return {"object": "list", "data": gpus, "has_more": len(rest) > limit, **ends}


def store_router(jobs: Jobs, prefix: str) -> APIRouter:
    """Its routes run once this server holds the store, and tell of a disk that fails them."""

    async def holding_the_store() -> AsyncIterator[None]:
        try:
            await jobs.open()
            yield
        except OSError as error:
            log.error("A request for %s failed: %s", prefix, error)
            raise HTTPException(507 if is_disk_full(error) else 500, explain_disk(error)) from None

    return APIRouter(prefix=prefix, tags=["Fine-tuning"], dependencies=[Depends(holding_the_store)])


def file_routes(jobs: Jobs) -> APIRouter:
    router, files = store_router(jobs, "/v1/files"), jobs.files

    @router.post("", openapi_extra=_UPLOAD_BODY)
    async def upload_file(request: Request) -> Json:
        """Its contents are checked by the job that reads it."""
        await jobs.open(create=True)
        async with files.drafting(current_caller().tenant) as draft:
            return _gpu(await store_upload(request, files, draft))

    @router.get("")
    async def list_files(
        purpose: str | None = None,
        after: str | None = None,
        limit: Limit = 10_000,
        order: Literal["asc", "desc"] = "desc",
    ) -> Json:
        found = [file for file in files.visible() if purpose in (None, file.purpose)]
        return page(found if order == "desc" else found[::-1], lambda file: file.id, _gpu, after, limit)

    @router.get("/{file_id}")
    async def get_file(file_id: str) -> Json:
        return _gpu(files.get(file_id))

    @router.get("/{file_id}/content", response_class=FileResponse)
    async def file_content(file_id: str) -> FileResponse:
        file = files.get(file_id)
        return FileResponse(files.path(file.id), media_type="application/octet-stream", filename=file.filename)

    @router.delete("/{file_id}")
    async def delete_file(file_id: str) -> Json:
        await jobs.delete_file(files.get(file_id))
        return {"id": file_id, "object": "file", "deleted": True}

    return router


def _gpu(file: StoredFile) -> Json:
    fixed = {"object": "file", "status": "processed", "created_at": int(file.created_at)}
    return file.model_dump(include={"id", "bytes", "filename", "purpose"}) | fixed
