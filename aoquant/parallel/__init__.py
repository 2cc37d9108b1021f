"""Tensor and expert parallelism on `torch.distributed`. It shards the unpacked `Weight`, never packed tensors."""
