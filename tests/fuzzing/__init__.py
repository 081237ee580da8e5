"""Seeded fuzzing of lorafold's own parsers. `python -m tests.fuzzing --help` runs it at length."""
