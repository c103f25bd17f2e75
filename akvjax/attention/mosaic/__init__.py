"""What the `hopper` and `ampere` kernels share: all but their copies and their products."""
