"""Runs, events, and the mapping from volume times to video times."""
