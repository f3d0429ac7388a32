"""The scheduler, which decides what runs in the next step, and the KV cache that it allocates from."""
