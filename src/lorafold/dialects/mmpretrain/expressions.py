"""Evaluates the simple expressions that configs use from their syntax tree, and runs no code."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.limits import LARGEST_NUMBER, Budget

_MAX_LENGTH = 100_000  # of a string or list that an expression builds
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"dict": dict, "int": int, "float": float}


@dataclass(frozen=True)
class UnknownValue:
    """The placeholder for a value that only running the config would give.

    It is an error only if lorafold needs that value.
    """

    place: str  # the line and file, as messages name them


@dataclass(frozen=True)
class ExpressionScope:
    """The variables of one config file, among which its expressions are evaluated."""

    label: str
    names: Mapping[str, Any]  # the variables that have been assigned so far
    budget: Budget

    def value(self, node: ast.expr) -> Any:
        """Returns the value of an expression, or an `UnknownValue` if it cannot be evaluated."""
        try:
            return self._value(node)
        except (LookupError, TypeError, ValueError, ArithmeticError):
            return UnknownValue(f"line {node.lineno} of {self.label}")

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        """Returns the keyword arguments of a call, with `**` expanded."""
        entries: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.value(keyword.value)
            entries |= {keyword.arg: value} if keyword.arg else value
        return entries

    def _charged(self, value: Any) -> Any:
        """Returns a value after charging all that it holds to the budget."""
        self.budget.spend_on(value)
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._charged(self._referent(node))
            case ast.Set([ast.Set([inner])]):  # mmengine's {{_base_.name}} parses as two sets
                return self._value(inner)
            case ast.List(items) | ast.Tuple(items):
                values = [self.value(item) for item in items]
                return values if isinstance(node, ast.List) else tuple(values)
            case ast.Dict(keys, items):
                entries: dict[Any, Any] = {}
                for key, item in zip(keys, items, strict=True):
                    entries |= {self._value(key): self.value(item)} if key else self._value(item)
                return entries
            case ast.Call(ast.Name(name), arguments) if name not in self.names:
                return _FUNCTIONS[name](*map(self._value, arguments), **self.keywords(node))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self._value(operand))
            case ast.BinOp(left, op, right):
                return self._charged(_bounded_operation(op, self._value(left), self._value(right)))
            case ast.JoinedStr(parts):
                return "".join(map(self._text, parts))
        raise ValueError

    def _referent(self, node: ast.expr) -> Any:
        """Returns what a name, `a.b` or `a[b]` refers to. An attribute is a key of a dict."""
        match node:
            case ast.Name(name):
                return self.names[name]
            case ast.Attribute(owner, name):
                return self._referent(owner)[name]
            case ast.Subscript(owner, index):
                return self._referent(owner)[self._value(index)]
        return self._value(node)

    def _text(self, node: ast.expr) -> str:
        """Returns one part of an f-string."""
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.FormattedValue(inner, -1, None):
                if isinstance(value := self._value(inner), str | int | float):
                    return str(value)[:_MAX_LENGTH]
        raise ValueError


def _bounded_operation(op: ast.operator, *operands: Any) -> Any:
    """Returns the result of a binary operator, or raises ValueError if it could be huge."""
    sizes = [len(x) if isinstance(x, str | bytes | list | tuple) else abs(x) for x in operands]
    numeric = all(isinstance(x, int | float) for x in operands)
    size = sizes[0] * sizes[1] if isinstance(op, ast.Mult) else max(sizes)
    if size > (LARGEST_NUMBER if numeric else _MAX_LENGTH):
        raise ValueError
    return _OPERATORS[type(op)](*operands)
