"""Jinja's sandbox, with a limit on a template's work, since the thread that renders it cannot be stopped."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from inspect import isbuiltin
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, modifies_known_mutable


class OutOfSteps(Exception):
    """OutOfSteps is raised by a template that needs more steps than it was given."""


@dataclass
class _Rendering:
    """A _Rendering is one run of a template."""

    steps_left: int
    variables: Mapping[str, Any]

    @cached_property
    def input_ids(self) -> set[int]:
        """The identities of the lists and dicts that the template was given, at any depth."""
        ids = set()
        pending = list(self.variables.values())
        while pending:
            value = pending.pop()
            if isinstance(value, dict | list | tuple):
                ids.add(id(value))
                pending += value.values() if isinstance(value, dict) else value
        return ids


_rendering: ContextVar[_Rendering] = ContextVar("template_rendering")


def _spend(steps: int) -> None:
    rendering = _rendering.get()
    rendering.steps_left -= steps
    if rendering.steps_left < 0:
        raise OutOfSteps


@pass_context  # or Jinja would run it while it compiles
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


class CountingSandbox(SandboxedEnvironment):
    """A CountingSandbox is a Jinja environment in which each iteration, call and subscript costs a step.

    A template may change the lists and dicts that it made itself, but not those that it was given.
    """

    intercepted_binops = frozenset({"*", "**"})

    def compile_counted(self, source: str) -> Callable[..., str]:
        """A function that takes the most steps that it may use, and then the template's variables by name."""
        self.filters["counted"] = _counted
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno, environment=self)
        template = self.from_string(tree)

        def render(max_steps: int, /, **variables: Any) -> str:
            previous = _rendering.set(_Rendering(max_steps, variables))
            try:
                return template.render(variables)
            finally:
                _rendering.reset(previous)  # or the thread would keep the conversation in memory

        return render

    def is_safe_attribute(self, owner: Any, attribute: str, value: Any) -> bool:
        if not super().is_safe_attribute(owner, attribute, value):
            return False
        if owner is dict:  # as in dict.clear(message)
            return not modifies_known_mutable({}, attribute)
        if not modifies_known_mutable(owner, attribute):
            return True
        rendering = _rendering.get(None)  # there is none while Jinja folds constants
        return rendering is not None and id(owner) not in rendering.input_ids

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _spend(1)
        if isbuiltin(function) and function.__name__ == "extend":  # which can double a list
            _spend(sum(len(argument) for argument in arguments if isinstance(argument, Sized)))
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
