"""Checkpoint files: resolving, reading and writing. Only pickled weights import torch."""
