"""Reads mmpretrain's training checkpoints, whose settings are a Python config."""
