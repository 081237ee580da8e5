"""Torch archives, the files that `torch.save` writes, read and written without running them."""
