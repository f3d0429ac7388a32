"""A plain-torch reference for each kernel, which says what that kernel does."""
