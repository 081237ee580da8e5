"""Decodes and encodes quantised weights, with one file for each codec, and does all rounding."""
