"""Harmless trials of what real mail meets, for `setup` and `doctor`."""
