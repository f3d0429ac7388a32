"""What a GGUF file says about its model, without reading a weight."""
