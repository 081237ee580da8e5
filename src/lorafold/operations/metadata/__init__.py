"""`lorafold.metadata`, which shows a header, or writes a copy of a file under another one."""
