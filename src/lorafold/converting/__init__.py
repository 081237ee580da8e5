"""Turns adapters into an update for each weight, and gives those the names of another dialect."""
