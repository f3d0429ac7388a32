"""The base model of a job: whether it can be trained, and whether its weights are still the same. All of it blocks."""

from pathlib import Path

from batching.checkpoint.gguf import files as gguf_files
from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest, ModelError
from batching.finetune.records import JobRecord
from batching.layers.projections import lora_target_shapes
from batching.layers.specs import DecoderConfig
from batching.models import read_decoder_config, training_obstacle
from batching.registry.adapters import describe_adapter, record_base
from batching.registry.fingerprint import fingerprint
from batching.registry.support import tensor_parallel_obstacle
from batching.types.model import ModelInfo
from batching.types.training import Hyperparameters


def trainable_config(model: ModelInfo, hyperparameters: Hyperparameters) -> DecoderConfig:
    """Returns the model's config, or raises with the reason why it cannot be trained so."""

    def refusal(cause: str) -> InvalidRequest:
        return InvalidRequest(f"model: {model.name} cannot be fine-tuned, as {cause}.", "model")

    if model.adapter:
        raise refusal(f"it is an adapter. Name its base, {model.parent}")
    config = None if model.pooling else read_decoder_config(open_source(model.weights.path).config)
    if not config:
        raise refusal("it is not a chat model of a native family")
    if obstacle := training_obstacle(open_source(model.weights.path).config):
        raise refusal(obstacle)
    settings = model.weights.settings
    if obstacle := tensor_parallel_obstacle(settings, "training"):
        raise refusal(obstacle)
    if settings.rope_alpha != 1 or settings.rope_scale != 1:
        raise refusal("--rope-alpha or --rope-scale stretches it. Register it once more without them")
    if hyperparameters.target_modules != Hyperparameters().target_modules:  # a model may lack some of the defaults
        for module in hyperparameters.target_modules:
            if not lora_target_shapes(config, [module]):
                problem = (
                    f"The model's layers have no {module}. Routed experts, embeddings and the head are not trained."
                )
                raise InvalidRequest(f"target_modules: {problem}", "target_modules")
    return config


def check_base_unchanged(job: JobRecord, model: ModelInfo) -> str:
    """Raises unless the model's weights are those that the job was made on. Returns their fingerprint."""
    current = fingerprint(model.weights.path)
    is_same = current == job.fingerprint if job.fingerprint else _is_same_by_dates(job, model.weights.path)
    if not is_same:
        raise InvalidRequest(
            f"The weights of {job.model} have changed since the job was made. Put the old ones back, or move the job "
            f"to the new ones with POST /v1/fine_tuning/jobs/{job.id}/rebase.",
            "model",
        )
    return current


def rebase_adapters(job: JobRecord, adapters: list[Path], model: ModelInfo) -> str:
    """Ties the adapters to the weights that the model has now, and returns the fingerprint of those."""
    trainable_config(model, job.hyperparameters)
    for folder in adapters:
        try:
            describe_adapter(folder, model.weights)
        except ModelError:
            problem = f"The job's adapter does not fit the layers that {job.model} has now. Train it anew."
            raise InvalidRequest(problem, "model") from None
    current = fingerprint(model.weights.path)
    for folder in adapters:
        record_base(folder, current)
    return current


def _is_same_by_dates(job: JobRecord, path: Path) -> bool:
    """A job that was stored without a fingerprint has only the sum of its base's dates and sizes to go by."""
    if path.is_dir():
        candidates = [*path.glob("*"), *path.glob("[0-9]_*/*")]
        files = [file for file in candidates if file.suffix in (".json", ".jinja", ".safetensors")]
    else:
        files = [*gguf_files.parts(path), *gguf_files.projectors_beside(path)]
    if job.stamp == sum(status.st_mtime_ns + status.st_size for status in map(Path.stat, files)):
        return True
    modified_suffixes = {file.suffix for file in files if file.stat().st_mtime > job.created_at}
    return bool(modified_suffixes) and modified_suffixes <= {".json", ".jinja"}
