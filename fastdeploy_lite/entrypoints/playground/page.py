"""The playground, as one document that may run only its own script and call only this server."""

import base64
import hashlib
from importlib.resources import files

from fastapi import Response

PLAYGROUND_PATH = "/"
POLICY = [
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # no string can be made into markup,
    "trusted-types rendered",  # but for what markup.py has sanitized
]
# Joined in this order. A script may use the names of those before it.
PARTS = {
    "style": ["playground.css", "answer.css"],
    "script": [
        "dom.js",
        "api.js",
        "settings.js",
        "pictures.js",
        "answer.js",
        "reply.js",
        "chat.js",
        "playground.js",
    ],
}


def _read(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


async def playground() -> Response:
    page, policy = _read("index.html"), POLICY.copy()
    for tag, names in PARTS.items():
        text = "\n".join(map(_read, names))
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy.append(
            f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        )
    headers = {"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"}
    return Response(page, headers=headers, media_type="text/html")
