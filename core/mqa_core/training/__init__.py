"""Losses, metrics and optimization."""
