"""Flags as the original scripts take them."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    def __init__(self, script: str, description: str | None, example: str) -> None:
        program = f"lorafold compat {script}"
        super().__init__(program, description=description, epilog=f"Example: {program} {example}")

    def flag(self, name: str, text: str, **settings: Any) -> None:
        """Under both `--a_b` and `--a-b`."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self.add_argument(*spellings, help=text, **settings)

    def switch(self, name: str, text: str) -> None:
        """Alone, or with `=True` or `=False`."""
        self.flag(name, text, nargs="?", const=True, default=False, type=boolean, metavar="BOOL")


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")
