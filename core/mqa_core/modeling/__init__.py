"""The interface to transformers' models and tokenizers."""
