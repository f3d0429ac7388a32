"""Who may use a model."""

from pathlib import Path

_JOB_PREFIX = "ftjob-"


def job_folder(path: Path) -> Path | None:
    """That of the fine-tuning job in which `path` lies, under whichever registry."""
    return next((each for each in (path, *path.parents) if each.name.startswith(_JOB_PREFIX)), None)
