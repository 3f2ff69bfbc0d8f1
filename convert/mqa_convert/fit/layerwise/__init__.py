"""The stages that fit one layer."""
