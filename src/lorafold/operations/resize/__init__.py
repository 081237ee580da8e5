"""Lowers the ranks of an adapter: analyse, allocate, reduce, write."""
