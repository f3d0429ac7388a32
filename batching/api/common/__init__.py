"""What the dialects share: request fields, message parts and the writer of content blocks."""
