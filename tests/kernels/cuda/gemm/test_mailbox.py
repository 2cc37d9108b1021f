"""The buffers that a GEMV polls."""

import torch

from aoquant.kernels.cuda.gemm.mailbox import Mailboxes, is_mailbox


def test_only_a_fresh_buffer_of_this_step_is_polled():
    mailboxes, like = Mailboxes(), torch.zeros(1, dtype=torch.bfloat16)
    mailboxes.size = 32
    assert mailboxes.take((1, 16)) is None
    for _ in range(2):
        mailboxes.refill(like)
        for box in mailboxes.take((1, 16)), mailboxes.take((2, 8)):
            assert is_mailbox(box) and not is_mailbox(box.clone()) and (box.view(torch.int16) == -1).all()
            box.zero_()
        assert mailboxes.take((1, 8)) is None
    mailboxes.refill(like)
    mailboxes.refill(None)
    assert mailboxes.take((1, 8)) is None
