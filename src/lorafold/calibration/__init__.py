"""Runs text through a language model, with one block in memory at a time."""
