"""Figures, as PNG. Nothing here loads torch."""
