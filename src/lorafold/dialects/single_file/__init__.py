"""Reads and writes adapters that are one file: kohya, LyCORIS, diffusers, ComfyUI and their kin.

A key is a prefix, a module and an ending. Trainers mix the three freely, so one reader takes all.
"""
