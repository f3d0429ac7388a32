"""Images, from bytes to embeddings."""
