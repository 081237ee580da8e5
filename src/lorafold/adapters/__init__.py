"""Adapters in one neutral form, the kinds of update, and the dialects that files speak."""
