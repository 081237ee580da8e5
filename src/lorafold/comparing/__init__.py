"""Lines up what several adapters or models do to each weight, and measures how that differs."""
