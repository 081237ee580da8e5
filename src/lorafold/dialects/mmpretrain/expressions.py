"""The values of the expressions that configs use, found from their syntax. Nothing is run."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.limits import LARGEST_NUMBER, Budget

_MAX_LENGTH = 100_000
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
    """Stands for a value that only running would give. That matters only if it is used."""

    place: str


@dataclass(frozen=True)
class ExpressionScope:
    label: str
    names: Mapping[str, Any]
    budget: Budget

    def value(self, node: ast.expr) -> Any:
        try:
            return self._value(node)
        except (LookupError, TypeError, ValueError, ArithmeticError):
            return UnknownValue(f"line {node.lineno} of {self.label}")

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.value(keyword.value)
            entries |= {keyword.arg: value} if keyword.arg else value
        return entries

    def _paid(self, value: Any) -> Any:
        self.budget.spend_on(value)
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._paid(self._referent(node))
            case ast.Set([ast.Set([inner])]):  # {{_base_.name}}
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
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._value(operand))
            case ast.BinOp(left, sign, right):
                return self._paid(_bounded(sign, self._value(left), self._value(right)))
            case ast.JoinedStr(parts):
                return "".join(map(self._text, parts))
        raise ValueError

    def _referent(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.names[name]
            case ast.Attribute(owner, name):
                return self._referent(owner)[name]
            case ast.Subscript(owner, index):
                return self._referent(owner)[self._value(index)]
        return self._value(node)

    def _text(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.FormattedValue(inner, -1, None):
                if isinstance(value := self._value(inner), str | int | float):
                    return str(value)[:_MAX_LENGTH]
        raise ValueError


def _bounded(sign: ast.operator, *operands: Any) -> Any:
    """Refuses what would fill the memory."""
    sizes = [len(x) if isinstance(x, str | bytes | list | tuple) else abs(x) for x in operands]
    numeric = all(isinstance(x, int | float) for x in operands)
    size = sizes[0] * sizes[1] if isinstance(sign, ast.Mult) else max(sizes)
    if size > (LARGEST_NUMBER if numeric else _MAX_LENGTH):
        raise ValueError
    return _OPERATORS[type(sign)](*operands)
