"""Reads the adapters that torchtune saves under its own names."""
