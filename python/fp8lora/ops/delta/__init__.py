"""A gated delta net's own ops."""
