"""The only part of the fit that touches transformers modules."""
