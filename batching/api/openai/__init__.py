"""OpenAI's dialect: chats, completions, embeddings, models, files and fine-tuning."""
