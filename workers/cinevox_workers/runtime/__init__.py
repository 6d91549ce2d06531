"""The worker, its compute process and checkpoints."""
