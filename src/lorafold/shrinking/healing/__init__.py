"""Trains a narrowed model toward its original, which is what `shrink --heal` does."""
