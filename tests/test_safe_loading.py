import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "imports",
    [
        "import torch, aoquant",
        "import aoquant, importlib.util; importlib.util.find_spec('torch'); import torch.nn",
        "import aoquant.stored, torch",
    ],
)
def test_the_order_of_imports_does_not_matter(imports):
    script = f"""
import sys
{imports}
assert aoquant.stored.rebuild_tensor in torch.serialization.get_safe_globals()
assert aoquant.safe_loading._AfterTorch not in sys.meta_path
assert "exec_module" not in vars(torch.__loader__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
