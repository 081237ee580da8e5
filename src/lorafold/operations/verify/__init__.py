"""Tells whether a checkpoint is a base with adapters merged in."""
