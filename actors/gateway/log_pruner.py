"""Keeps event logs within their limits. Only new work triggers it: an idle daemon has no timer."""

import contextlib
import logging
import time

from msgspec.structs import replace

from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api.replies import CollectionReply, ErrorReply, Reply
from corral.protocol.api.requests import Collect
from corral.protocol.config.file import Config
from corral.protocol.messages.base import GATEWAY, JOURNAL
from corral.protocol.messages.calls import ClientRequest, ReplyAddress
from corral.protocol.storage.home import Home

INTERVAL_S = 600
REPLY_ADDRESS = ReplyAddress(GATEWAY, "pruning", "pruning")

logger = logging.getLogger("corral")


class LogPruner:
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        # Its mtime is the last run, so that a daemon which restarts often still prunes.
        self._timestamp_path = home.run / "pruned"
        try:
            self._last_run_at = self._timestamp_path.stat().st_mtime
        except OSError:
            self._record_run()

    def prune_if_due(self, config: Config) -> None:
        if abs(time.time() - self._last_run_at) >= INTERVAL_S:
            self._record_run()
            request = apply_default_limits(Collect(routine=True), config)
            self._context.send(JOURNAL, ClientRequest(REPLY_ADDRESS, request))

    def _record_run(self) -> None:
        self._last_run_at = time.time()
        with contextlib.suppress(OSError):
            self._timestamp_path.touch()


def apply_default_limits(request: Collect, config: Config) -> Collect:
    if request.older_than is None:
        request = replace(request, older_than=config.keep_days * 86400)
    if request.max_log_bytes is None:
        request = replace(request, max_log_bytes=round(config.log_mib * (1 << 20)))
    return request


def log_result(reply: Reply) -> None:
    match reply:
        case ErrorReply(error=error):
            logger.warning("Could not prune event logs: %s", error.message)
        case CollectionReply(collection=collection) if collection.freed:
            message = "Pruned the event logs of %d agents, %d bytes"
            logger.info(message, len(collection.freed), collection.bytes)
