"""Chooses an adapter's ranks, makes the factors, and stores them: analyse, allocate, write."""
