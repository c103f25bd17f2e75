"""One decoder driven by the Hugging Face config, and its checkpoints."""
