"""Opens a checkpoint as a model: its weights, config, tied embeddings, heads and tokenizer."""
