"""The peers of `kernproof bench`. Each yields its contenders: one call in several settings."""
