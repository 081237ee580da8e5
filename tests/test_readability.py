"""The source keeps what a newcomer relies on: docstrings, and one meaning for each class name."""

import ast
from collections import Counter
from pathlib import Path

import lorafold

ROOT = Path(lorafold.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def classes():
    for path, tree in TREES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef))


def test_modules_classes_and_public_functions_begin_with_a_sentence():
    nodes = [*TREES.items(), *classes()]
    for path, tree in TREES.items():
        functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
        nodes += [(path, node) for node in functions if not node.name.startswith("_")]
    first_paragraphs = {
        f"{path}: {getattr(node, 'name', '')}": (ast.get_docstring(node) or "").partition("\n\n")[0]
        for path, node in nodes
    }
    assert [name for name, text in first_paragraphs.items() if not text.endswith(".")] == []


def test_no_class_name_is_used_twice():
    counts = Counter(node.name for _, node in classes())
    assert [name for name, count in counts.items() if count > 1] == []
