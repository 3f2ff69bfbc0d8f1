"""Tuning of all attention layers together."""
