"""The elementwise kernels between matmuls: the residual add with RMSNorm, and the gated activation."""
