"""One reader for each family of trainers."""
