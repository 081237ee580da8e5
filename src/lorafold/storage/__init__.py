"""Bytes only: files, folders, the Hub, and the containers that hold tensors."""
