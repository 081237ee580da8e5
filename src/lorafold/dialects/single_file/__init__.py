"""Adapters that are one file: kohya, LyCORIS, OneTrainer, diffusers, ComfyUI, XLabs and kin.

A key is a prefix, a module and a suffix. Trainers mix the three freely, so one reader takes all.
"""
