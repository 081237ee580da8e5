"""The ways to choose, from activations, what a narrowed model keeps."""
