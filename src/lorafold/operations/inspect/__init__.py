"""Describes an adapter or a model."""
