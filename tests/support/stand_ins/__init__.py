"""Stand-ins for the files that one page's examples name. Each module has a `save(root)`."""

import importlib
import pkgutil


def save_all(root):
    for found in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{found.name}").save(root)
