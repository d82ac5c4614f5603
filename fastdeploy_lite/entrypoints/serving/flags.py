"""The server's command line. The engine's flags come from `Config`."""

import argparse
import json
import os
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, inspect

from fastdeploy_lite.config import Config, Positive, described
from fastdeploy_lite.errors import StartupError

Port = Annotated[int, Meta(ge=0, le=65535)]


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, described("the address to listen on")] = "127.0.0.1"
    port: Annotated[Port, described("0 takes any free port")] = 8000
    metrics_port: Annotated[Port | None, described("a further port that serves only /metrics")] = None
    served_model_name: Annotated[
        str | None, described("the model's only name in the API (--model, or any)")
    ] = None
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
    enable_reasoning: Annotated[bool, described("accepted as in vLLM; reasoning needs no flag")] = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See --help.")


def _add_flags(parser: argparse.ArgumentParser, kind: type[msgspec.Struct]) -> None:
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        options: dict[str, Any] = {"help": field.type.extra_json_schema["description"].replace("%", "%%")}
        if isinstance(field.default, bool):
            options["action"] = argparse.BooleanOptionalAction
        elif isinstance(field.default, tuple):
            options |= {"nargs": "+", "action": "extend"}
        elif isinstance(field.default, msgspec.Struct):
            options["type"] = json.loads
        elif field.default:
            options["help"] += f" ({field.default})"
        parser.add_argument(f"--{field.name.replace('_', '-')}", **options)


def _dashed(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def parse_flags(arguments: Sequence[str]) -> tuple[ServerOptions, Config]:
    parser = _Parser(
        prog="fastdeploy-lite",
        description="Serves a reasoning model over an OpenAI-compatible API. Defaults are in brackets.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    _add_flags(parser, Config)
    _add_flags(parser, ServerOptions)
    given = vars(parser.parse_args([_dashed(argument) for argument in arguments]))
    if key := os.environ.get("FD_API_KEY"):
        given.setdefault("api_key", [key])
    server = {name: given.pop(name) for name in ServerOptions.__struct_fields__ if name in given}
    try:
        return msgspec.convert(server, ServerOptions, strict=False), msgspec.convert(
            given, Config, strict=False
        )
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        parser.error(f"--{name.rstrip('`').replace('_', '-')}: {problem}")
