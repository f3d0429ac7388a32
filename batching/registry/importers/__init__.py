"""Takes over the models of Ollama, LM Studio and exllamav2-openai-server."""
