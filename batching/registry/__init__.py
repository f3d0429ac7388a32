"""Which models exist, their settings, and where their files come from."""
