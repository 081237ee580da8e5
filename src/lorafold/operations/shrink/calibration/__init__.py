"""The methods that run text through a model, one block at a time."""
