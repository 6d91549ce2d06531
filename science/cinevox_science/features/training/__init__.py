"""Training networks on labeled clips."""
