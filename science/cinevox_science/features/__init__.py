"""Feature spaces: their specifications, extractors and values."""
