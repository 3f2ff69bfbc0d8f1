"""Text: reading, tokenizing, windowing and generating it."""
