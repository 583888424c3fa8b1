"""What fp8lora knows about model families."""
