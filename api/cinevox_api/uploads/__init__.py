"""Receiving, parsing and storing uploaded files."""
