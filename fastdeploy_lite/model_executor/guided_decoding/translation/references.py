"""Finds what a `$ref` points to within its own document. Nothing is ever fetched."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin


class References:
    def __init__(self, root: Any, dialect: str) -> None:
        self._root = root
        self._ref_hides_id = "draft-0" in dialect
        self._named = {"": root}  # by address, with the anchor if there is one
        self._bases: dict[int, str] = {}
        self._index(root, "")

    def target(self, schema: dict[str, Any]) -> Any:
        """None if it is not in the document."""
        address, _, fragment = schema["$ref"].partition("#")
        base = urljoin(self._bases[id(schema)], address)
        if fragment[:1] not in "/":
            return self._named.get(f"{base}#{fragment}")
        # Many schemas give their parts ids, and still mean a bare path to start at the top.
        for target in (self._named.get(base), None if address else self._root):
            with suppress(LookupError, TypeError, ValueError):
                for step in unquote(fragment).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(name) if isinstance(target, list) else name]  # type: ignore[index]
                return target
        return None

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            name = node.get("$id", node.get("id"))
            if isinstance(name, str) and (node is self._root or not (self._ref_hides_id and "$ref" in node)):
                address, _, anchor = name.partition("#")
                with suppress(ValueError):
                    base = urljoin(base, address)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, node)
                self._named.setdefault(base, node)
            if "$anchor" in node:
                self._named.setdefault(f"{base}#{node['$anchor']}", node)
            self._bases[id(node)] = base
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            self._index(child, base)
