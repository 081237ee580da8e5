"""The operation `compare`, which tells how adapters, checkpoints or models differ."""
