"""Option declarations, commands and recipes."""
