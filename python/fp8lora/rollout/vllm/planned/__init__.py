"""Our own model class for vLLM, which runs the trainer's plans."""
