"""The text that the fit trains and validates on."""
