"""Calibrated conversion, one layer at a time. Start at pipeline.py; docs/method.md gives the maths."""
