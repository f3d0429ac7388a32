"""What the server tells about itself: request records, the status feed and metrics."""
