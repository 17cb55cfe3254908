"""Ready adapters. Each is one file that imports nothing of the others, so it can be copied."""
