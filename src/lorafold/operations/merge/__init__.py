"""Runs the recipes of a fold as tasks, and stores the result like its base."""
