"""Makes an adapter of the difference between two models."""
