"""What CPU kernels are made of: register blocks, the matrix product, and the bridge to XLA."""
