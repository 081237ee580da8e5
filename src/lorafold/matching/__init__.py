"""Which base weight each part of an adapter changes, and where in it."""
