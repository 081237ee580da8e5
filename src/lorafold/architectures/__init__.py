"""How architectures name and arrange their weights, and where an update lands in one."""
