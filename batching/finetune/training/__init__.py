"""LoRA training in torch, around weights that are being served."""
