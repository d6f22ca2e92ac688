"""The I/O actors that read config.toml for sessions, without passing its secrets to them."""

import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, assert_never

import msgspec
from msgspec.structs import replace

from corral.actors.keeper.client.actor import KeeperClient
from corral.actors.keeper.client.launch_spec import read_launch_variables
from corral.actors.providers.adapter import Profile
from corral.actors.providers.mcp_servers import complete_servers
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.session.messages import (
    GetPrice,
    GetProfile,
    PriceLoaded,
    ProfileLoaded,
    WriteWithServers,
)
from corral.protocol.api.errors import CorralError
from corral.protocol.api.mcp_servers import has_variables
from corral.protocol.config.file import ConfigFile, Price, Provider
from corral.protocol.messages.base import get_session_address
from corral.protocol.messages.keepers import CloseInput, Write
from corral.protocol.storage.home import Home

LOOKUP_TIMEOUT_S = 50
LOOKUP_RETRY_S = 60
PRICE_TTL_S = 3600  # some prices depend on the date or the hour
MAX_CACHED_PRICES = 1000
_LOOKUP_ARGV = (sys.executable, "-P", str(Path(__file__).with_name("published_prices.py")))
logger = logging.getLogger("corral")

Tiers = tuple[tuple[int, Price], ...]  # the first starts at 0 input tokens


class SettingsReader(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._config = ConfigFile(home.config)
        self._mcp_server_argv: tuple[str, ...] = (sys.executable, "-P", "-m", "corral", "mcp")
        self._mcp_server_argv += (f"--home={home.root}",) if home.root else ()
        self._price_cache: dict[str, tuple[float, Tiers]] = {}  # expiry time and tiers
        self._pending_requests: list[GetPrice] = []
        self._is_lookup_running = False

    def handle(self, message: GetProfile | GetPrice) -> None:
        match message:
            case GetProfile(agent_id, provider_name):
                provider = self._config.read_or_last_good().providers.get(provider_name)
                # An unknown provider is reported when its launch fails.
                profile = _build_profile(provider) if provider else Profile()
                profile = replace(
                    profile, mcp_command=self._mcp_server_argv, is_root=os.geteuid() == 0
                )
                self._context.send(get_session_address(agent_id), ProfileLoaded(profile))
            case GetPrice():
                self._send_price(message)
            case _:
                assert_never(message)

    def _send_price(self, request: GetPrice) -> None:
        configured_prices = self._config.read_or_last_good().prices
        price = next(filter(None, map(configured_prices.get, request.models)), None)
        reply = PriceLoaded(request, price, configured=price is not None)
        for model in request.models if request.published else ():
            if reply.price:
                break
            expires_at, tiers = self._price_cache.get(model, (0, ()))
            if self._context.clock.now() > expires_at:
                return self._start_lookup(model, request)
            reply = PriceLoaded(request, tiers[0][1] if tiers else None, tiers=tiers[1:])
        self._context.send(get_session_address(request.agent_id), reply)

    def _start_lookup(self, model: str, request: GetPrice) -> None:
        """Queue `request`. At most one lookup process runs at a time."""
        self._pending_requests.append(request)
        if not self._is_lookup_running:
            self._is_lookup_running = True
            self._context.run_in_worker(
                partial(_fetch_tiers, model), partial(self._handle_lookup_result, model)
            )

    def _handle_lookup_result(self, model: str, tiers: Tiers | None) -> None:
        ttl_s = PRICE_TTL_S
        if tiers is None:  # the lookup failed: keep any expired price until the retry
            ttl_s, (_, tiers) = LOOKUP_RETRY_S, self._price_cache.get(model, (0, ()))
        if len(self._price_cache) >= MAX_CACHED_PRICES:
            del self._price_cache[next(iter(self._price_cache))]
        self._price_cache[model] = self._context.clock.now() + ttl_s, tiers
        requests, self._pending_requests = self._pending_requests, []
        self._is_lookup_running = False
        for request in requests:
            self._send_price(request)


class McpKeeperClient(KeeperClient):
    """Adds MCP servers just before a write, so that no checkpoint or trace has their secrets."""

    def __init__(self, context: ActorContext, home: Home) -> None:
        super().__init__(context, home, "session")
        self._config = ConfigFile(home.config)

    def handle(self, message: Any) -> None:
        if isinstance(message, WriteWithServers):
            message = self._complete_write(message.write, message.provider)
        super().handle(message)

    def _complete_write(self, write: Write, provider_name: str) -> Write | CloseInput:
        provider = self._config.read_or_last_good().providers.get(provider_name)
        tree, variables = self._trees.get(write.process), {}
        try:
            if tree and has_variables(write.data.decode()):
                variables = read_launch_variables(tree)
        except CorralError:  # the tree is adopted, and its command has exited or never started
            return CloseInput(write.process)
        servers = provider.mcp_servers if provider else {}
        return replace(write, data=complete_servers(write.data, servers, variables))


def _build_profile(provider: Provider) -> Profile:
    return Profile(
        provider.mode,
        tuple(provider.options.items()),
        provider.auth_method,
        provider.client_tools,
        provider.reports_cost,
        tuple(sorted({server.transport for server in provider.mcp_servers.values()})),
        program=provider.program,
    )


def _fetch_tiers(model: str) -> Tiers | None:
    """Return None if the lookup fails, and () if `model` has no published price."""
    try:
        lookup = subprocess.run(
            _LOOKUP_ARGV,
            input=msgspec.json.encode(model),
            stdout=subprocess.PIPE,
            timeout=LOOKUP_TIMEOUT_S,
            check=True,
        )
        tiers = msgspec.json.decode(lookup.stdout, type=Tiers)
    except OSError, subprocess.SubprocessError, msgspec.DecodeError:
        logger.exception("Cannot look up the price of model %r", model)
        return None
    return tiers
