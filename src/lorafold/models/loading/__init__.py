"""Describes a model as transformers holds it in memory, which is not always how it is stored."""
