"""Causal attention over a row's segments, and over a sampler's pages."""
