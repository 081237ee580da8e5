"""What lorafold knows about each model family, from names, shapes and a config alone.

Each family has one file here, which `registry.py` lists. `core/` defines the notations that those
files are written in, and the look-ups through which the rest of lorafold asks all of them.
"""
