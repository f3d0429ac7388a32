"""LoRA fine-tuning: uploaded files, their training examples, and the life of a job."""
