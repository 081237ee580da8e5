"""The role of every axis of every tensor: one table for each architecture."""
