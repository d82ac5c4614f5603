"""`kv_transfer_params`: what a prefill node tells a decode node, by way of the router."""

import logging
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import startup_step
from fastdeploy_lite.request import Ticket
from fastdeploy_lite.splitwise.protocol import Signer

logger = logging.getLogger(__name__)


class Tickets:
    def __init__(self, config: Config) -> None:
        self._signer = Signer()
        with startup_step("--prefill-peers must be addresses or ranges"):
            self._peers = [
                ip_network(peer, strict=False) for peer in config.prefill_peers or ("127.0.0.0/8", "::1")
            ]

    def write(self, ticket: Ticket) -> dict[str, str]:
        return {"ticket": self._signer.seal(ticket).hex()}

    def read(self, params: dict[str, Any]) -> Ticket | None:
        """A client can send these too. Without a sound ticket, the decode node computes the prompt itself."""
        if "ticket" not in params:
            return None
        with suppress(TypeError, ValueError):
            ticket = self._signer.open(bytes.fromhex(params["ticket"]), Ticket)
            if ticket and any(ip_address(ticket.host) in peer for peer in self._peers):
                return ticket
        logger.warning("Ignored a ticket with another transfer key, or from outside --prefill-peers")
        return None
