"""Spaces and regions, and how voxels are matched between them."""
