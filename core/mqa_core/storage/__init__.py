"""Atomic files, output directories, resume state and the tensor cache."""
