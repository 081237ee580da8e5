"""Folds adapters into a base."""
