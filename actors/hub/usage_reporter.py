"""A host's usage reports to its hub: one at a time, each resent until it is acknowledged."""

from collections.abc import Callable

from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.hub.wire import (
    HEARTBEAT_INTERVAL_S,
    USAGE_REPORTS,
    HeartbeatAck,
    UsageAck,
    UsageReport,
)
from corral.protocol.messages.base import JOURNAL
from corral.protocol.messages.usage import ReadUnreportedUsage, UnreportedUsage


class UsageReporter:
    def __init__(
        self, context: ActorContext, scope: str, send_frame: Callable[[bytes], None]
    ) -> None:
        self._context, self._scope, self._send_frame = context, scope, send_frame
        self._hub_accepts_reports = False
        self._has_changes = True
        self._requested_at: float | None = None  # set while a read or its report is in flight
        self._acknowledged_revision = 0

    def handle_change(self) -> None:
        self._has_changes = True
        self._request_rows()

    def handle_heartbeat_ack(self, ack: HeartbeatAck) -> None:
        self._hub_accepts_reports = USAGE_REPORTS in ack.features
        if (
            self._requested_at is not None
            and self._context.clock.now() > self._requested_at + HEARTBEAT_INTERVAL_S
        ):
            self._requested_at, self._has_changes = None, True
        self._request_rows()

    def handle_usage_ack(self, ack: UsageAck) -> None:
        self._acknowledged_revision, self._requested_at = ack.revision, None
        self.handle_change()

    def handle_rows(self, unreported: UnreportedUsage) -> None:
        if unreported.rows and unreported.scope == self._scope:
            self._send_frame(codec.encode(UsageReport(unreported.revision, unreported.rows)))
        else:
            self._requested_at = None
            self._request_rows()

    def _request_rows(self) -> None:
        if self._hub_accepts_reports and self._has_changes and self._requested_at is None:
            self._has_changes, self._requested_at = False, self._context.clock.now()
            self._context.send(
                JOURNAL, ReadUnreportedUsage(self._scope, self._acknowledged_revision)
            )
