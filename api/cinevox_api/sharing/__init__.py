"""Conversion between stored results and model files."""
