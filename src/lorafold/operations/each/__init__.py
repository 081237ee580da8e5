"""Runs `inspect`, `resize` or `convert` on every adapter in a folder."""
