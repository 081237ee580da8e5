"""Writes an adapter in another dialect."""
