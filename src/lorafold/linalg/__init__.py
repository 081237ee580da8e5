"""Tensor math that knows nothing of files, names or models."""
