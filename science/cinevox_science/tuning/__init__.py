"""What drives a fitted voxel: its receptive field, layers, columns and clips."""
