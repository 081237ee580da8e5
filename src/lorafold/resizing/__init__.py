"""Chooses an adapter's ranks, computes factors of those ranks, and stores them."""
