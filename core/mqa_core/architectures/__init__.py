"""Model families and their attention shapes. Nothing here imports torch."""
