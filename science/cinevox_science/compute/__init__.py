"""Low-level numerical back ends."""
