"""What the report runs, in which order, and for how long."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_MINUTES = 8
ROOT = Path(__file__).parents[2]  # a clone, or else the folder that the wheel was installed into
MODELS = ROOT / "tests" / "data"
IS_CLONE = MODELS.is_dir() and (ROOT / "benchmarks" / "report.py").is_file()


@dataclass(frozen=True, slots=True)
class Part:
    """A part is a list of checks that runs in a process of its own, or is divided among several."""

    name: str
    function: str  # as module:name; it takes a Setup and returns the checks
    budget_s: float
    check_s: float  # a check that takes longer counts as hung
    processes: int = 1
    needs_clone: bool = False


@dataclass(frozen=True, slots=True)
class Stage:
    """A stage is a list of parts that start in order, and have all ended `ends_s` after the report began."""

    ends_s: float
    parts: tuple[Part, ...]
    concurrent: bool = False


MACHINE = Stage(60, (Part("machine", "batching.report.machine:checks", 60, 55),))

# These mostly wait for compilers and time nothing, so they share the GPU. The slowest to compile go first.
_CORRECTNESS = (
    Part("prepare", "benchmarks.report:prepare", 250, 220, processes=2, needs_clone=True),
    Part("kernels", "batching.report.kernels:checks", 200, 90),
    Part("graphs", "batching.report.models:graphs", 200, 150, needs_clone=True),
    Part("sleep", "batching.report.models:sleep", 200, 150, needs_clone=True),
    Part("determinism", "batching.report.determinism:checks", 250, 220, processes=3, needs_clone=True),
    Part("matmuls", "batching.report.matmuls:checks", 250, 90, processes=5),
    Part("logits", "batching.report.models:logits", 250, 150, processes=6, needs_clone=True),
)
_SPEED = (
    Part("gptq-speed", "benchmarks.report:gptq_speed", 130, 125, needs_clone=True),
    Part("gptq-profile", "benchmarks.report:gptq_profile", 70, 65, needs_clone=True),
    Part("gguf-speed", "benchmarks.report:gguf_speed", 70, 65, needs_clone=True),
    Part("experts-speed", "benchmarks.report:experts_speed", 70, 65, needs_clone=True),
    Part("gguf-profile", "benchmarks.report:gguf_profile", 70, 65, needs_clone=True),
)
STAGES = Stage(260, _CORRECTNESS, concurrent=True), Stage(465, _SPEED)
PART_NAMES = [part.name for stage in STAGES for part in stage.parts]
