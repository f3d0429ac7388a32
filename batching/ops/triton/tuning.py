"""Autotuning: chooses launch shapes by timing a few on the user's GPU, once, and keeps the choices on disk.

A kernel's wrapper puts all that depends on the shape into a function, and hands it over with its candidates:

    def run(tile: Tile) -> Tensor:
        out = x.new_empty(...)
        launch(kernel, grid_for(tile), x, out, TOKENS=tile.tokens, num_warps=tile.warps)
        return out

    return tuned(x.device, ("matmul", inputs, outputs, size_class, x.dtype), (default, other), run)

- The key holds all that should change the choice, and nothing finer: a key that the load does not reach gets the first
  candidate. So it names a class of batch sizes, never the size. The first call with a key is the one that is timed.
- The key and the candidates are hashable, and their `repr` is the same in every process.
- `run` is called many times with the same inputs, and must give the same result each time.
- Each distinct kernel among the candidates costs a compilation in a model's first load. Offer two or three.
- A candidate that cannot launch, or whose result differs from the first one's, is passed over with a warning.

Only a load times anything, within `Tuner.timing`. At any other time `tuned` is a dictionary lookup and one call of
`run`, so it is safe in a request and in a graph capture. A choice never changes while the process lives.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from batching.atomic import atomic_write

log = logging.getLogger(__name__)

Candidate = TypeVar("Candidate", bound=Hashable)
Timer = Callable[[Callable[[], object]], float]  # the seconds that the GPU spends on a job


class _Problem(NamedTuple):
    """A _Problem is one choice to make: which of these candidates is the fastest for this key."""

    key: Hashable
    candidates: tuple[Any, ...]

    @property
    def name(self) -> str:
        """In the file."""
        return repr((self.key, self.candidates))


_Chooser = Callable[[_Problem, Callable[[Any], Tensor]], Any]

_LEAST_SPEEDUP = 0.03  # a smaller lead over the default is noise

_choices: defaultdict[torch.device, dict[_Problem, Any]] = defaultdict(dict)
_chooser: ContextVar[_Chooser | None] = ContextVar("launch_shape_chooser", default=None)


def tuned(
    device: torch.device, key: Hashable, candidates: tuple[Candidate, ...], run: Callable[[Candidate], Tensor]
) -> Tensor:
    """Calls `run` with the candidate that was chosen for `key` on this device."""
    problem = _Problem(key, candidates)
    choices = _choices[device]
    if problem in choices:
        return run(choices[problem])
    chooser = _chooser.get()
    if chooser is not None and len(candidates) > 1:
        return run(chooser(problem, run))
    # The default is now compiled and perhaps captured, so a later load must not choose another.
    choices[problem] = candidates[0]
    return run(candidates[0])


def forget_choices() -> None:
    """Starts over as a new process would. No model may be loaded."""
    _choices.clear()


class Tuner:
    """A Tuner makes the choices for one GPU during a load, and keeps them in a file."""

    def __init__(
        self, device: torch.device, file: Path, timer: Timer, require_agreement: Callable[[Tensor, Tensor], None]
    ) -> None:
        self._choices = _choices[device]
        self._file = file
        self._timer = timer
        self._require_agreement = require_agreement
        self._stored = self._read()
        self._unsaved: dict[str, str] = {}
        self.needs_timing = False  # whether `listing` has met a key that needs timing

    def listing(self) -> AbstractContextManager[None]:
        """For a dry run: where no choice is stored, every candidate makes its launches, so that all get compiled."""
        return _choosing_with(self._launch_all)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Times the candidates of each key that this thread meets, unless a choice is stored."""
        with _choosing_with(self._time_all):
            yield
        self._save()

    def _restore_choice(self, problem: _Problem) -> bool:
        """Returns whether the problem now has a choice."""
        for candidate in problem.candidates:
            if repr(candidate) == self._stored.get(problem.name):
                self._choices[problem] = candidate
        return problem in self._choices

    def _launch_all(self, problem: _Problem, run: Callable[[Any], Tensor]) -> Any:
        if self._restore_choice(problem):
            return self._choices[problem]
        self.needs_timing = True
        default, *others = problem.candidates
        for candidate in others:
            run(candidate)
        return default  # which `tuned` launches

    def _time_all(self, problem: _Problem, run: Callable[[Any], Tensor]) -> Any:
        if self._restore_choice(problem):
            return self._choices[problem]
        default, *others = problem.candidates
        expected = run(default).clone()  # the candidates may share an output
        seconds = {default: self._timer(partial(run, default)) * (1 - _LEAST_SPEEDUP)}
        for candidate in others:
            try:
                self._require_agreement(run(candidate), expected)
                seconds[candidate] = self._timer(partial(run, candidate))
            except torch.OutOfMemoryError:  # that says nothing lasting about the candidate
                raise
            except Exception as error:
                log.warning("The launch shape %s is not used for %s: %s", candidate, problem.key, error)
        fastest = min(seconds, key=seconds.__getitem__)
        self._choices[problem] = fastest
        self._unsaved[problem.name] = repr(fastest)
        return fastest

    def _read(self) -> dict[str, str]:
        with suppress(OSError, ValueError):  # what is missing or damaged is timed again
            stored = json.loads(self._file.read_text())
            if isinstance(stored, dict):
                return stored
        return {}

    def _save(self) -> None:
        if not self._unsaved:
            return
        merged = self._read() | self._unsaved  # another process may have added its own
        self._unsaved = {}
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file, durable=False) as temporary:
                temporary.write_text(json.dumps(merged, indent=1))
        except OSError as error:
            log.warning("The next start will time launch shapes again, as they could not be saved: %s", error)


@contextmanager
def _choosing_with(chooser: _Chooser) -> Iterator[None]:
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)
