"""The records that describe an adapter in no dialect, which readers fill and the engines use."""
