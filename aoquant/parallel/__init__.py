"""Tensor and expert parallelism on `torch.distributed`. It cuts the neutral `Weight`, never packed tensors."""
