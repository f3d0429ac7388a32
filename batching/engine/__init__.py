"""The step loop of each loaded model, and the loading, sleeping and swapping of models."""
