"""What the portable, GeForce and KV cache kernels are made of."""
