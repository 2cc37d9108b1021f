"""aoquant's own CUDA kernels. Each `.cu` file lies beside the Python that declares and launches it."""
