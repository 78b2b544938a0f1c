"""`state_bits=8`: moments in blocks of 8-bit codes, and 8 more bits for a half weight in the place of a master."""
