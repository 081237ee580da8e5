"""Runs planned tasks, and makes their output appear whole or not at all."""
