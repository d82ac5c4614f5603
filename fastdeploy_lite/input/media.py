"""From an image's URL to its pixels, as a person would see them."""

import base64
import io
import time
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, build_opener

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fastdeploy_lite.errors import RequestError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64_000_000
MAX_DOWNLOAD_BYTES = 32 * 2**20
DOWNLOAD_SECONDS = 10


def load_image(url: str, allowed_domains: Sequence[str]) -> Image.Image:
    try:
        data = (
            base64.b64decode(url.partition(",")[2])
            if url.startswith("data:")
            else _download(url, allowed_domains)
        )
        return _as_seen(Image.open(io.BytesIO(data), formats=FORMATS))
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise _refusal(f"is not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except (OSError, ValueError, SyntaxError, HTTPException) as error:
        raise _refusal(f"could not be read: {str(error)[:200]}") from None


def _refusal(problem: str) -> RequestError:
    return RequestError(f"An image {problem}.", "messages")


def _too_many_pixels() -> RequestError:
    return _refusal(f"has over {MAX_PIXELS:,} pixels. Make it smaller")


def _as_seen(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_many_pixels()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _download(url: str, allowed_domains: Sequence[str]) -> bytes:
    def check(target: str) -> None:
        parts = urlsplit(target)
        # With a name before the host, parsers can disagree about which is the host.
        plain = parts.scheme in ("http", "https") and not {"@", "\\"} & set(parts.netloc)
        if not plain or parts.hostname not in [domain.lower() for domain in allowed_domains]:
            raise _refusal("must be a data: URL, or come from one of --allowed-media-domains")

    class CheckedRedirects(HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> Any:
            check(arguments[-1])
            return super().redirect_request(*arguments)

    check(url)
    data, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    with build_opener(CheckedRedirects).open(url, timeout=DOWNLOAD_SECONDS) as response:
        while piece := response.read1(2**20):
            data += piece
            if len(data) > MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                raise _refusal(f"is over {MAX_DOWNLOAD_BYTES >> 20} MiB, or took over {DOWNLOAD_SECONDS} s")
    return bytes(data)
