"""Lists the model classes on which a release of vLLM serves LoRA, from its source alone.

python -m tests.support.vllm_classes UNPACKED_WHEEL > src/lorafold/serving/vllm_classes.json
"""

import ast
import json
import re
import sys
from pathlib import Path

_NOT_SERVED = ("_VLLM_MODELS", "_SPECULATIVE_DECODING_MODELS")


def registered(package):
    """Yields each name that a config may give as its architecture, with vLLM's class for it."""
    for node in ast.parse((package / "model_executor/models/registry.py").read_text()).body:
        is_table = isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
        if is_table and node.targets[0].id not in _NOT_SERVED:
            for key, value in zip(node.value.keys, node.value.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(value, ast.Tuple):
                    yield key.value, value.elts[1].value


def lineage(name, classes):
    """A class's name and those of its ancestors, nearest first."""
    bases = [ast.unparse(base) for base in classes[name].bases] if name in classes else []
    bases = [re.sub(r"\[.*", "", base).rpartition(".")[2] for base in bases]
    return [name, *(own for base in bases if base != name for own in lineage(base, classes))]


def attribute(name, wanted, classes):
    """The source text of a class attribute, leaving aside the interface's default."""
    for owner in (o for o in lineage(name, classes) if o in classes and o != "SupportsLoRA"):
        for node in classes[owner].body:
            target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", 0)
            if getattr(target, "id", "") == wanted and node.value:
                return ast.unparse(node.value)
    return ""


def survey(package):
    classes = {}
    for folder in ("model_executor/models", "models"):
        for path in sorted((package / folder).rglob("*.py")):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    classes.setdefault(node.name, node)
    for architecture, name in sorted(dict(registered(package)).items()):
        if "SupportsLoRA" in (ancestors := lineage(name, classes)):
            traits = re.findall(r"'(\w+)':", attribute(name, "embedding_modules", classes))
            traits += ["stacks"] * (attribute(name, "is_3d_moe_weight", classes) == "True")
            traits += ["multimodal"] * ("SupportsMultiModal" in ancestors)
            yield architecture, " ".join(traits)


if __name__ == "__main__":
    print(json.dumps(dict(survey(Path(sys.argv[1], "vllm"))), indent=0))
