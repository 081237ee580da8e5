"""Reads and writes the files of each trainer, with one module or package for each dialect."""
