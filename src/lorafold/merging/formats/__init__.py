"""Writes a merge in another format than its base's, for `--quantize TYPE` and `--like`.

A format is given by a template, which is a model with the keys, types and settings that the output
is to have. `--like` opens one, and each `--quantize TYPE` has a file here that makes one up.
"""
