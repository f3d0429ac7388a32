"""Collects the rules of a grammar in llguidance's Lark."""

import json
from collections.abc import Iterable, Sequence

_PARAMETER_BITS = 64  # of a parametric rule


def one_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def quoted(text: str) -> str:
    """The expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class LarkRules:
    """LarkRules are the rules of one grammar. Their methods return expressions that refer to them."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}  # so that equal rules are defined once

    def add_rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Returns its name. In Lark, a prefix in capitals makes it a terminal."""
        key = body, prefix, options
        if key not in self._names:
            self._names[key] = self.reserve_name(prefix)
            self.define_rule(self._names[key], body, options)
        return self._names[key]

    def reserve_name(self, prefix: str = "rule") -> str:
        """A name for a rule that is defined later, so that it can refer to itself."""
        name = f"{prefix}_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define_rule(self, name: str, body: str, options: str = "") -> None:
        self._rules[name] = f"{name}{options}: {body}"

    def any_but(self, terminal: str, excluded: Sequence[str]) -> str:
        """What a terminal or a /regex/ matches, except for these texts."""
        if not excluded:
            return terminal
        return self.add_rule(f"{terminal} & ~{one_of(map(quoted, excluded))}", prefix="OTHER")

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], separator: str = "", other: str | None = None
    ) -> str:
        """All required members and any optional ones, each once, in any order. `other` may come any number of times."""
        members = [self.add_rule(member) for member in (*required, *optional)]
        counted = members[:_PARAMETER_BITS]
        repeatable = members[_PARAMETER_BITS:]
        if other:
            repeatable.append(self.add_rule(other))
        if not members and not other:
            return '""'

        # Both rules have a parameter, with a bit for each member that has come.
        from_member = self.reserve_name()
        after_member = self.reserve_name()
        choices = [f"{each} {after_member}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(counted)]
        choices += [f"{each} {after_member}::_" for each in repeatable]
        self.define_rule(from_member, "\n  | ".join(choices), "::_")

        end = '""'
        if required:
            end += f" %if is_ones([0:{min(len(required), _PARAMETER_BITS)}])"
        more = f"{self.add_rule(separator) if separator else ''} {from_member}::_"
        if not repeatable:
            more += f" %if not(is_ones([0:{len(counted)}]))"
        self.define_rule(after_member, f"{end}\n  | {more}", "::_")

        first = self.add_rule(f"{from_member}::0x0")
        return first if required else f"({first}?)"

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.values()])
