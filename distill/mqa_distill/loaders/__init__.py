"""Training batches. A loader's position is all in its `state`, so that a resumed run sees the same text."""
