"""The stages between GEMMs, each one pass over the activations."""
