"""What Ollama keeps beside a model: its template, system prompt, parameters and opening messages."""
