"""The part of a layer in which tokens meet. Each kind is one file."""
