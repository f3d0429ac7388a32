"""Jinja's sandbox, with a limit on a template's work, since the thread that renders it cannot be stopped."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment


class OutOfSteps(Exception):
    """OutOfSteps is raised by a template that needs more steps than it was given."""


@dataclass(slots=True)
class _StepBudget:
    """A _StepBudget is what one rendering has left."""

    steps: int


_budget: ContextVar[_StepBudget] = ContextVar("template_step_budget")


def _spend(steps: int) -> None:
    budget = _budget.get()
    budget.steps -= steps
    if budget.steps < 0:
        raise OutOfSteps


@pass_context  # or Jinja would run it while it compiles
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


class CountingSandbox(ImmutableSandboxedEnvironment):
    """A CountingSandbox is a Jinja environment in which each iteration, call and subscript costs a step."""

    intercepted_binops = frozenset({"*", "**"})

    def compile_counted(self, source: str) -> Callable[..., str]:
        """A function that takes the most steps that it may use, and then the template's variables by name."""
        self.filters["counted"] = _counted
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno, environment=self)
        template = self.from_string(tree)

        def render(max_steps: int, /, **variables: Any) -> str:
            _budget.set(_StepBudget(max_steps))
            return template.render(variables)

        return render

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _spend(1)
        return super().call(context, function, *arguments, **keywords)

    def getitem(self, container: Any, key: Any) -> Any:
        _spend(1)  # filters such as selectattr loop through this
        return super().getitem(container, key)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Repeating and raising to a power cost a step for each item or factor."""
        for count, repeated in ((left, right), (right, left)):
            if isinstance(count, int) and isinstance(repeated, Sized):
                _spend(max(count, 0) * len(repeated))
        if operator == "**" and isinstance(right, int):
            _spend(abs(right))
        return super().call_binop(context, operator, left, right)
