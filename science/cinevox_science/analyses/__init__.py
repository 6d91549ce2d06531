"""One module per analysis: typed inputs to a typed result with its notes."""
