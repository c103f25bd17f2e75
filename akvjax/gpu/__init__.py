"""Products on NVIDIA GPUs, in Pallas Mosaic GPU."""
