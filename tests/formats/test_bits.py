import pytest
import torch

from aoquant.formats import bits


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("count", [1, 7, 8, 9, 64])
@pytest.mark.parametrize("rows", [1, 3])
def test_fields_are_lowest_first_whatever_the_strides(width, count, rows):
    codes = torch.randint(1 << width, (rows * count + 1,), dtype=torch.uint8)[1:].view(count, rows).T
    words = bits.pack(codes, width)
    assert words.shape == (rows, bits.words_for(count, width))
    for row, packed in zip(codes.tolist(), words.tolist(), strict=True):
        whole = sum(word % 2**32 << 32 * index for index, word in enumerate(packed))
        assert whole == sum(code << width * index for index, code in enumerate(row))
    assert torch.equal(bits.unpack(words.T.contiguous().T, width, count), codes)
