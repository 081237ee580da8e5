"""Turns adapters into changes of weights, and those into the keys of another dialect."""
