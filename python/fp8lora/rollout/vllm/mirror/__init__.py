"""For a model with no plans: vLLM's or transformers' layers, on the trainer's tensors."""
