"""Logical weights over stored tensors: rounding, ties, and what `config.json` says."""
