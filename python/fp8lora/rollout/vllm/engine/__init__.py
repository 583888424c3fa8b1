"""vLLM's engine as a guest in the trainer's process: its arguments, life and requests."""
