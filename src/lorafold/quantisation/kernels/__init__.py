"""Optional compiled loops for the 8-bit types, which give the bytes of the portable code."""
