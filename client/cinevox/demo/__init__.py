"""A small simulated study."""
