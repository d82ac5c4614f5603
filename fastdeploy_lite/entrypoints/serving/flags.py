"""The options of the HTTP side. The engine's are in `Config`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fastdeploy_lite.config import Positive, described

Port = Annotated[int, Meta(ge=0, le=65535)]


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, described("the address to listen on")] = "127.0.0.1"
    port: Annotated[Port, described("0 takes any free port")] = 8000
    metrics_port: Annotated[Port | None, described("a further port that serves only /metrics")] = None
    served_model_name: Annotated[
        tuple[str, ...], described("the model's only names in the API (--model, or any)")
    ] = ()
    root_path: Annotated[
        str,
        Meta(pattern=r"^(/[\w.~-]+)*/?$", description="the path under which a proxy publishes the server"),
    ] = ""
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        described("info has a line for each request"),
    ] = "info"
    otlp_traces_endpoint: Annotated[
        Annotated[str, Meta(pattern="^https?://")] | None,
        described("where to send OpenTelemetry spans, such as http://localhost:4318/v1/traces"),
    ] = None
    # Less than the five minutes for which deploy/compose.yaml waits.
    drain_seconds: Annotated[
        float, Meta(ge=0, le=86400), described("how long open requests may take after SIGTERM")
    ] = 290
    api_key: Annotated[
        tuple[Annotated[str, Meta(pattern=r"\S")], ...], described("keys that clients may use (FD_API_KEY)")
    ] = ()
    allowed_origins: Annotated[
        tuple[Annotated[str, Meta(pattern=r"^(\*|null|[\w+.-]+://[^/*]*/?)$")], ...],
        described("pages that may call the server besides local ones, such as https://app.example.com, or *"),
    ] = ()
    allowed_hosts: Annotated[
        tuple[str, ...], described("public names by which the server may be reached, or *")
    ] = ()
    max_concurrency: Annotated[Positive, described("open requests beyond which others get a 429")] = 512
    # Longer than clients keep idle connections, so that it is never we who close one as it is reused.
    client_timeout: Annotated[
        int, Meta(ge=1, le=32767), described("seconds that a client may take to send, or go without reading")
    ] = 120
    responses_store_mib: Annotated[
        int, Meta(ge=0), described("memory for the replies that /v1/responses keeps; 0 keeps none")
    ] = 256
    responses_store_seconds: Annotated[
        Positive, described("how long /v1/responses keeps a reply after its last use")
    ] = 86400
