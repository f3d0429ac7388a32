"""/v1/fine_tuning/jobs."""

from typing import Any, Literal, Self

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field, ValidationError, model_validator

from batching.api.common.message_parts import Lenient
from batching.api.openai.chat import ChatBody
from batching.api.openai.files import Limit, page, store_router
from batching.api.responses import Json
from batching.errors import InvalidRequest
from batching.finetune.jobs import Jobs
from batching.finetune.journal import Journal
from batching.finetune.records import Event
from batching.settings import Record, explain
from batching.types.caller import current_caller, require_admin
from batching.types.conversation import Conversation
from batching.types.training import Hyperparameters

_PLAIN_FIELDS = {"id", "model", "status", "training_file", "validation_file", "hyperparameters", "metadata"}
_PLAIN_FIELDS |= {"trained_tokens", "finished_at", "error", "result_files"}
_MOST_METADATA_CHARACTERS = 16_384  # more than OpenAI allows
# Fields of OpenAI's, Together's and Mistral's jobs that ask for something, each with what to do instead.
_REFUSALS = {
    "integrations": "Metrics are not sent elsewhere. Read the job's events, or its result file.",
    **dict.fromkeys(("training_method", "training_type"), "Use `method`, and the hyperparameters."),
    **dict.fromkeys(("from_checkpoint", "from_hf_model"), "A job starts from `model`."),
    "train_on_inputs": "Only the assistant's messages are trained.",
    "lora_r": "Use `lora_rank`.",
    "validation_files": "Use `validation_file`.",
}


class Supervised(Record):
    model_config = ConfigDict(extra="forbid")

    hyperparameters: Hyperparameters = Hyperparameters()


class Method(Record):
    model_config = ConfigDict(extra="forbid")

    type: Literal["supervised"] = "supervised"
    supervised: Supervised = Supervised()


class JobBody(Lenient):
    model: str
    training_file: str
    validation_file: str | None = None
    suffix: str = Field("", pattern=r"^[\w. -]{0,64}$")
    seed: int = Hyperparameters.model_fields["seed"]  # type: ignore[assignment]
    method: Method = Method()
    """Its hyperparameters win over those at the top."""
    hyperparameters: Hyperparameters = Hyperparameters()
    metadata: dict[str, str] | None = None

    @model_validator(mode="after")
    def _refuse_what_would_be_lost(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _REFUSALS and value and value != "auto":
                raise InvalidRequest(f"{name}: It is not supported. {_REFUSALS[name]}", name)
        if sum(len(key) + len(value) for key, value in (self.metadata or {}).items()) > _MOST_METADATA_CHARACTERS:
            raise InvalidRequest(f"metadata: It has more than {_MOST_METADATA_CHARACTERS:,} characters.", "metadata")
        return self

    def chosen(self) -> Hyperparameters:
        """A hyperparameter among the job's own fields counts too, and is checked only here."""
        try:
            return Hyperparameters.layered(self.method.supervised.hyperparameters, self.hyperparameters, self)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InvalidRequest(explain(problem), str(problem["loc"][0])) from None


def parse_chat(body: dict[str, Any]) -> Conversation:
    return ChatBody.model_validate(body).translate()


def fine_tuning_routes(jobs: Jobs) -> APIRouter:
    router = store_router(jobs, "/v1/fine_tuning/jobs")

    @router.post("")
    async def create_job(body: JobBody) -> Json:
        fields = body.model_dump(include={"training_file", "validation_file", "metadata"})
        return _gpu(await jobs.create(body.model, body.suffix, body.chosen(), **fields))

    @router.get("")
    async def list_jobs(request: Request, after: str | None = None, limit: Limit = 20) -> Json:
        """Newest first. `metadata[key]=value` narrows the list."""
        wanted = {name[9:-1]: value for name, value in request.query_params.items() if name.startswith("metadata[")}
        found = [each for each in jobs.visible() if wanted.items() <= (each.job.metadata or {}).items()]
        return page(found, lambda journal: journal.job.id, _gpu, after, limit)

    @router.get("/{job_id}")
    async def get_job(job_id: str) -> Json:
        return _gpu(jobs.get(job_id))

    @router.post("/{job_id}/cancel")
    async def cancel_job(job_id: str) -> Json:
        return _gpu(await jobs.cancel(job_id))

    @router.post("/{job_id}/pause")
    async def pause_job(job_id: str) -> Json:
        return _gpu(await jobs.pause(job_id))

    @router.post("/{job_id}/resume")
    async def resume_job(job_id: str) -> Json:
        """A paused or failed job goes on from its last save."""
        return _gpu(await jobs.resume(job_id))

    @router.post("/{job_id}/rebase")
    async def rebase_job(job_id: str) -> Json:
        """Moves the job and its adapters to the weights that its base has now."""
        return _gpu(await jobs.rebase(job_id))

    @router.delete("/{job_id}")
    async def delete_job(job_id: str) -> Json:
        """A finished job, with its models and its result files."""
        await jobs.delete(job_id)
        return {"id": job_id, "object": "fine_tuning.job", "deleted": True}

    @router.get("/{job_id}/events")
    async def list_events(job_id: str, after: str | None = None, limit: Limit = 20) -> Json:
        return page(jobs.get(job_id).events[::-1], lambda event: event.id, _event, after, limit)

    @router.get("/{job_id}/checkpoints")
    async def list_checkpoints(job_id: str, after: str | None = None, limit: Limit = 10) -> Json:
        fixed = {"object": "fine_tuning.job.checkpoint", "fine_tuning_job_id": job_id}
        checkpoints = jobs.get(job_id).job.checkpoints[::-1]
        return page(checkpoints, lambda each: each["id"], lambda each: each | fixed, after, limit)

    @router.post("/{job_id}/merge")
    async def merge_job(job_id: str) -> Json:
        """Writes the base with the adapter added, for transformers, and answers with the folder on the server."""
        jobs.get(job_id)  # another tenant's job is a 404, not a 403
        require_admin("merge a model")
        return {"id": job_id, "merged_path": str(await jobs.merge(job_id))}

    return router


def _gpu(journal: Journal) -> Json:
    job, has_succeeded = journal.job, journal.job.status == "succeeded"
    gpu = job.model_dump(mode="json", include=_PLAIN_FIELDS)
    if has_succeeded and current_caller().is_admin:
        gpu["adapter_path"] = str(journal.adapter(job.total_steps))
    return gpu | {
        "object": "fine_tuning.job",
        "created_at": int(job.created_at),
        "organization_id": job.tenant or "batching",
        "fine_tuned_model": job.name if has_succeeded else None,
        "seed": job.hyperparameters.seed,
        "method": {"type": "supervised", "supervised": {"hyperparameters": gpu["hyperparameters"]}},
    }


def _event(event: Event) -> Json:
    fixed = {"object": "fine_tuning.job.event", "type": "metrics" if event.data else "message"}
    return event.model_dump(exclude={"version"}) | fixed | {"created_at": int(event.created_at)}
