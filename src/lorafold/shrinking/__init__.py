"""Narrows a model's width: chooses the channels to keep, and computes the narrower tensors.

Every axis of a tensor has a role: "R" is the residual stream, "M" the MLP's units, "H" the channels
of the attention heads, "KV" those of grouped key and value heads, and "Q" those of queries and keys
where they are chosen apart from the values. `planning.py` chooses among the three methods.
"""
