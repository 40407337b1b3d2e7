"""The warp-specialised kernel for H100 and H200, in Triton's Gluon dialect."""
