"""A mixture's routing, and its experts in both directions."""
