import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.media import load_image
from tests.support.server import user

# Dark on the left and white on the right, so a wrong turn or background shows.
SEEN = np.tile(np.repeat(np.array([64, 255], np.uint8), 24), (32, 1))
GREY = Image.fromarray(SEEN)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def ask(*parts):
    return user(
        [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": data_url(saved(part))}}
            for part in parts
        ]
    )


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(GREY.rotate(90, expand=True).convert("RGB"), "JPEG", exif=exif, quality=100)


FILES = {
    "grey": saved(GREY),
    "16-bit grey": saved(Image.fromarray(SEEN.astype(np.uint16) * 257)),
    "turned JPEG": turned(),
    "CMYK JPEG": saved(GREY.convert("CMYK"), "JPEG", quality=100),
    "WebP": saved(GREY.convert("RGB"), "WEBP", lossless=True),
    "alpha": saved(Image.fromarray(np.dstack([np.full_like(SEEN, 64)] * 3 + [(SEEN == 64) * np.uint8(255)]))),
    "palette with a clear colour": saved(
        GREY.point(lambda value: 64 * (value == 64)).convert("P"), "GIF", transparency=0
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_is_seen_alike(name):
    pixels = np.asarray(load_image(data_url(FILES[name]), ()), int)
    assert pixels.shape == (32, 48, 3) and np.abs(pixels - SEEN[..., None]).max() <= 2


@pytest.mark.parametrize(
    ("url", "says"),
    [
        (data_url(b"text"), "not one of JPEG"),
        (data_url(FILES["turned JPEG"][:-40]), "could not be read"),
        (data_url(saved(Image.new("1", (9000, 8000)))), "over 64,000,000 pixels"),
        ("data:image/png;base64,A", "could not be read"),
    ],
    ids=["not an image", "truncated", "huge", "bad base64"],
)
def test_a_bad_image_is_refused(url, says):
    with pytest.raises(RequestError, match=says):
        load_image(url, ())


def test_only_allowed_hosts_are_contacted_and_no_file_is_read(tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            host = {"/near": "127.0.0.1", "/far": "localhost"}.get(self.path)
            self.send_response(302 if host else 200)
            self.send_header("Location", f"http://{host}:{port}/image")
            self.end_headers()
            self.wfile.write(FILES["grey"])

    (path := tmp_path / "image.png").write_bytes(FILES["grey"])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        port, allowed = site.server_port, ["127.0.0.1"]
        threading.Thread(target=site.serve_forever, daemon=True).start()
        assert load_image(f"http://127.0.0.1:{port}/near", allowed).size == GREY.size
        for url, domains in [
            (f"http://127.0.0.1:{port}/image", []),
            (f"http://127.0.0.1:{port}/far", allowed),
            (f"http://localhost:{port}\\@127.0.0.1:{port}/image", allowed),
            (f"file://127.0.0.1{path}", allowed),
            (str(path), allowed),
        ]:
            with pytest.raises(RequestError, match="--allowed-media-domains"):
                load_image(url, domains)
        site.shutdown()
    assert asked == ["/near", "/image", "/far"]
