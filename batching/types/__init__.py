"""What crosses the layers, a file for each border."""
