"""The public API for serving engines that host aoquant's weights and kernels. It works on plain tensors.

It imports no transformers and patches nothing. The plug-ins for vLLM and SGLang use only these names.
"""

from aoquant.hosting.checkpoints import read_checkpoint
from aoquant.hosting.packed import PackedWeight, linear, moe, pack, warm_up
from aoquant.hosting.selection import skip_reason
from aoquant.hosting.shards import ShardLoader

__all__ = ["PackedWeight", "ShardLoader", "linear", "moe", "pack", "read_checkpoint", "skip_reason", "warm_up"]
