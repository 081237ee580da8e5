"""Chooses codes and scales so that a layer's outputs, and not its weights, have the least error.

With H = XᵀX of the layer's inputs X, the error of storing Q for a target T is
tr((Q - T) H (Q - T)ᵀ). `inputs` gathers X, `metric` models H, and `solver` lowers that error.
"""
