"""One file for each formula by which an adapter changes a weight."""
