"""Finds the base weight that each part of an adapter changes, and where in it the change lands."""
