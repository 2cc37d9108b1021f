"""Images from data URLs, through the model's processor. Nothing here opens a file or an address."""

from __future__ import annotations

import base64
import io
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from PIL import Image, ImageOps
from torch import Tensor

from aoquant.engine import media
from aoquant.engine.request import Media
from aoquant.serve.errors import ApiError
from aoquant.serve.messages import ImageUrl
from aoquant.utils.wording import one_line

MAX_IMAGES = 16  # in one request
MAX_PIXELS = 4096 * 4096  # of those together
_MAX_WAITING_BYTES = 1 << 30  # of all the pixels that the model has yet to read
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class Pictures:
    """One prompt's token ids and pixels, until the model has made `Media` of them."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.ids: list[int] = inputs["input_ids"][0].tolist()
        self.bytes = sum(each.nbytes for each in inputs.values() if isinstance(each, Tensor))
        self._inputs = inputs
        self._media: Media | None = None

    def read(self, model: Any) -> Media:
        """Run the vision tower, once for all the choices. This is for the model's thread."""
        if self._media is None:
            floats = {
                name for name, each in self._inputs.items() if isinstance(each, Tensor) and each.is_floating_point()
            }
            inputs = self._inputs | {name: self._inputs[name].to(model.dtype) for name in floats}
            (found,) = media.read(model, inputs["input_ids"], torch.ones_like(inputs["input_ids"]).bool(), inputs)
            if found is None:
                raise ValueError("the model's chat template has no place for an image in such a message.")
            self._media, self._inputs, self.bytes = found, {}, 0
        return self._media


class Images:
    """A vision model's processor, for any thread."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._lock = processor, threading.Lock()  # its tokenizer encodes for one thread at a time
        self._waiting: WeakSet[Pictures] = WeakSet()

    def process(self, prompt: str, urls: Sequence[ImageUrl]) -> Pictures:
        if len(urls) > MAX_IMAGES:
            raise _refusal(f"the request has {len(urls)} images, and the limit is {MAX_IMAGES}. Send fewer.")
        opened = [_open(number, each.url) for number, each in enumerate(urls, 1)]
        if sum(image.width * image.height for image in opened) > MAX_PIXELS:
            raise _too_large()
        images = [_decode(number, image) for number, image in enumerate(opened, 1)]
        with self._lock:
            if sum(each.bytes for each in self._waiting) > _MAX_WAITING_BYTES:
                raise ApiError(
                    429, "too many images wait for the model. Try again shortly.", code="rate_limit_exceeded"
                )
            try:
                inputs = self._processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt")
            except (ValueError, IndexError, StopIteration, ArithmeticError) as error:
                raise _refusal(f"the model's processor cannot take these images ({one_line(error)}).") from None
            self._waiting.add(pictures := Pictures(dict(inputs)))
        return pictures


def _open(number: int, url: str) -> Image.Image:
    """The image, of which only the header has been read."""
    head, _, payload = url.partition(",")
    try:
        if not head.lower().endswith(";base64"):
            raise ValueError("not base64")
        return Image.open(io.BytesIO(base64.b64decode("".join(payload.split()), validate=True)), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large() from None
    except (ValueError, OSError):
        raise _refusal(f"image {number} is not a PNG, JPEG, WebP or GIF in base64.") from None


def _decode(number: int, image: Image.Image) -> Image.Image:
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
            upright = upright.convert("I").point(lambda value: value / 257)
        # Dropping the alpha channel would show whatever lies under the transparent parts, which is often black.
        return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise _refusal(f"image {number} is damaged ({one_line(error)}).") from None


def _too_large() -> ApiError:
    return _refusal(f"the images have over {MAX_PIXELS} pixels together. Shrink them.")


def _refusal(message: str) -> ApiError:
    return ApiError(400, message, "messages")
