"""The kinds of batch that the engine plays."""
