"""Reads the trainers that save loralib's keys, which only the names of their modules tell apart."""
