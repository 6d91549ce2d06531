"""Importers that read a data set in its native layout, and upload it."""
