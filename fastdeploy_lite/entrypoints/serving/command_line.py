"""Reads the server's options from its command line and from a `--config` file."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import yaml
from msgspec import inspect

from fastdeploy_lite.config import Config
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.entrypoints.serving.foreign_flags import FOREIGN_FLAGS, SHORT_FLAGS, check_met
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.version import VERSION


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See --help.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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
        elif isinstance(field.default, msgspec.Struct) or field.default_factory is dict:
            options["type"] = json.loads
        elif field.default:
            options["help"] += f" ({field.default})"
        parser.add_argument(_flag(field.name), **options)


def _parser() -> _Parser:
    parser = _Parser(
        prog="fastdeploy-lite",
        usage="%(prog)s [serve [MODEL]] [flags]",
        description="Serves a reasoning model over an OpenAI-compatible API. Defaults are in brackets.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    parser.add_argument("--config", metavar="FILE", help="flags as YAML or JSON; the command line wins")
    _add_flags(parser, Config)
    _add_flags(parser, ServerOptions)
    others = parser.add_argument_group("accepted for launch lines from FastDeploy and vLLM")
    for name, met in FOREIGN_FLAGS.items():
        flags = filter(None, (_flag(name), SHORT_FLAGS.get(name)))
        action = argparse.BooleanOptionalAction if met.is_switch else "store"
        others.add_argument(*flags, action=action, help=met.why)
    return parser


def _dashed(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _as_arguments(entries: dict[str, Any]) -> Iterator[str]:
    for name, value in entries.items():
        if isinstance(value, bool):
            yield _flag(name if value else f"no-{name}")
        elif value is not None:
            for each in value if isinstance(value, list) else [value]:
                yield f"{_flag(name)}={json.dumps(each) if isinstance(each, dict) else each}"


def _read_config(parser: _Parser, path: str) -> dict[str, Any]:
    try:
        with startup_step("It cannot be read"):
            entries = msgspec.convert(
                yaml.safe_load(Path(path).expanduser().read_bytes()) or {}, dict[str, Any]
            )
        if "config" in entries:
            raise StartupError("One such file cannot name another.")
        return vars(parser.parse_args(list(_as_arguments(entries))))
    except StartupError as error:
        raise StartupError(f"--config {path}: {error}") from error


def parse_flags(arguments: Sequence[str]) -> tuple[ServerOptions, Config]:
    parser, words = _parser(), [_dashed(argument) for argument in arguments]
    if words[:1] == ["serve"]:
        words[:1] = ["--model"] if words[1:] and not words[1].startswith("-") else []
    given = vars(parser.parse_args(words))
    if "config" in given:
        given = _read_config(parser, given.pop("config")) | given
    for name in given.keys() & FOREIGN_FLAGS:
        check_met(name, given.pop(name))
    if "log_level" in given:
        given["log_level"] = given["log_level"].lower()
    if key := os.environ.get("FD_API_KEY"):
        given.setdefault("api_key", [key])
    server = {name: given.pop(name) for name in ServerOptions.__struct_fields__ if name in given}
    try:
        options = msgspec.convert(server, ServerOptions, strict=False)
        return options, msgspec.convert(given, Config, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        parser.error(f"{_flag(name.rstrip('`'))}: {problem}")
