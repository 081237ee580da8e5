"""Narrows a model's width: chooses the channels to keep, and computes the narrower tensors."""
