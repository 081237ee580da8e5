"""Fits the low-rank factors of an adapter to what a model answers on a text."""
