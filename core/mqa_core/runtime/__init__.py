"""Devices, random generators and CPU tuning."""
