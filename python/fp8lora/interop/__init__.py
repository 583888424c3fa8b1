"""The only code that relies on private parts of torch's modules, transformers and PEFT."""
