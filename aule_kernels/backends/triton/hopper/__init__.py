"""The warp-specialised kernels for H100 and H200, in Triton's Gluon dialect."""
