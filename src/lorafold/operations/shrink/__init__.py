"""Narrows a model: its residual stream, its MLPs and its heads."""
