"""Lowers the ranks of an adapter, and keeps its dialect."""
