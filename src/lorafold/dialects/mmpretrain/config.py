"""Reads an mmengine config, with its inheritance, without running it."""

from __future__ import annotations

import ast
import copy
import os
import warnings
from pathlib import Path
from typing import Any

from lorafold import limits
from lorafold.dialects.mmpretrain.expressions import ExpressionScope, UnknownValue
from lorafold.errors import InputError
from lorafold.storage.files import File, LocalFile, MemoryFile

_PARENTS, _DELETE = "_base_", "_delete_"
_VALUES_PER_FILE = 2000  # what each file costs of the budget, since parents may be read repeatedly


def read_config(file: File) -> dict[str, Any]:
    """Returns the values of a config in Python, YAML or JSON, merged over those that it inherits.

    A value that only running the file would give is an `UnknownValue`.
    """
    return _ConfigReader(file, (), limits.Budget(file.label)).read()


def _merged(parent: Any, child: Any) -> Any:
    """Returns a child config's value laid over its parent's, by mmengine's rules.

    Dicts merge at every depth, unless the child says `_delete_`. Lists are replaced.
    """
    if not isinstance(child, dict):
        return child
    if isinstance(parent, UnknownValue) and not child.get(_DELETE):
        return parent
    kept = parent if isinstance(parent, dict) and not child.get(_DELETE) else {}
    return kept | {k: _merged(kept.get(k), value) for k, value in child.items() if k != _DELETE}


class _ConfigReader:
    """The interpreter of one config file, for the few statements that configs use.

    `children` are the files that inherit from this one, by which a cycle is noticed. All of them
    share one `budget`.
    """

    def __init__(self, file: File, children: tuple[Path, ...], budget: limits.Budget) -> None:
        self._file, self._children, self._budget = file, children, budget
        self._names: dict[str, Any] = {}
        self._scope = ExpressionScope(file.label, self._names, budget)

    def read(self) -> dict[str, Any]:
        """Returns the file's values, merged over those of its parents."""
        file = self._file
        if file.path and file.path.resolve() in self._children:
            raise InputError(f"{file.label} inherits from itself")
        text = file.read_text(limits.CONFIG_BYTES)
        self._budget.spend(_VALUES_PER_FILE + len(text) // 2)
        try:
            if isinstance(file, MemoryFile) or Path(file.label).suffix.lower() == ".py":
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # such as the one for `\d` in a plain string
                    own = self._interpret_all(ast.parse(text).body)
            else:
                own = file.read_yaml()
                own[_PARENTS] = self._inherited(own.get(_PARENTS, []))
            self._budget.spend_on(own)
            return dict(_merged(own.pop(_PARENTS, {}), own))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            raise InputError(f"{file.label} is not a config: {error}") from error

    def _interpret_all(self, statements: list[ast.stmt]) -> dict[str, Any]:
        """Returns the variables that a Python config's statements assign."""
        for statement in statements:
            try:
                self._interpret(statement)
            except (LookupError, TypeError):
                raise InputError(
                    f"line {statement.lineno} of {self._file.label} cannot be read without running "
                    "it, which lorafold never does; use the config that training dumped"
                ) from None
        return self._names

    def _inherited(self, paths: Any) -> dict[str, Any]:
        """Returns the values of the parent files that `_base_` lists."""
        listed = [paths] if isinstance(paths, str) else paths
        if not isinstance(listed, list | tuple) or not all(isinstance(p, str) for p in listed):
            raise InputError(f"{self._file.label}: {_PARENTS} should list the paths of files")
        return {key: value for path in listed for key, value in self._parent(path).items()}

    def _parent(self, relative: str) -> dict[str, Any]:
        here = self._file.path
        if not here or not os.path.isfile(path := here.parent / relative):
            raise InputError(
                f"{self._file.label} inherits from {relative}, which is not a file beside it; "
                "use the config that training dumped"
            )
        return _ConfigReader(
            LocalFile(path), (*self._children, here.resolve()), self._budget
        ).read()

    def _interpret(self, statement: ast.stmt) -> None:
        """Applies a statement to the variables, and raises TypeError for one that it cannot."""
        value = self._scope.value
        match statement:
            case ast.Assign([ast.Name("_base_")], paths):
                self._names[_PARENTS] = self._inherited(value(paths))
            case ast.Assign(targets, source):
                for target in targets:
                    self._assign(target, value(source))
            case ast.AnnAssign(target, _, source) if source:
                self._assign(target, value(source))
            case ast.Expr(ast.Call(ast.Attribute(owner, "update" | "merge"), arguments) as call):
                entries = value(owner)
                for change in (*map(value, arguments), self._scope.keywords(call)):
                    entries |= _merged(entries, change)
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))], imports):
                for entry in imports:
                    self._import_parent(entry)
            case ast.Import(names) | ast.ImportFrom(_, names):  # an imported class is just its name
                self._names |= {alias.asname or alias.name: alias.name for alias in names}
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case _:
                raise TypeError

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._names[name] = value
            case ast.Attribute(owner, name):
                self._scope.value(owner)[name] = value
            case ast.Subscript(owner, index):
                key = self._scope.value(index)
                if isinstance(key, UnknownValue):
                    raise TypeError
                self._scope.value(owner)[key] = value
            case ast.Tuple(targets):
                for inner, item in zip(targets, value, strict=True):
                    self._assign(inner, item)
            case _:
                raise TypeError

    def _import_parent(self, statement: ast.stmt) -> None:
        """Applies a `from ... import` under `with read_base()`, mmengine's newer way to inherit."""
        if not isinstance(statement, ast.ImportFrom) or not statement.module:
            raise TypeError
        path = "../" * (statement.level - 1) + statement.module.replace(".", "/") + ".py"
        parent = copy.deepcopy(self._parent(path))
        for alias in statement.names:
            self._names |= (
                parent if alias.name == "*" else {alias.asname or alias.name: parent[alias.name]}
            )
