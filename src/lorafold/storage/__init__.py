"""Reads and lays out bytes: files, folders, the Hub, and the file formats that hold tensors.

Nothing here knows what a tensor means. `opening.py` is the way in for reading a checkpoint, and
`arrangement.py` for planning the files of an output.
"""
