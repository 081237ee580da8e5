"""The adapter methods, one to a file: how each is stored, and how it changes a weight."""
