"""The files that `torch.save` writes, read and written by offset without running them."""
