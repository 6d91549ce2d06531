"""A check of the CUDA path that needs no server and no network."""
