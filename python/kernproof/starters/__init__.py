"""What `kernproof init` writes: a plain PyTorch version of each operation."""
