"""Diffusion models under their original names and under those of diffusers."""
