"""Runs a request to completion: renews its lease, streams its events, cancels it on interrupt."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from corral.client.arguments import make_invalid_error
from corral.client.connection import DaemonConnection
from corral.client.pending_calls import PendingCalls
from corral.protocol.api.errors import CorralError
from corral.protocol.api.replies import OperationReply, check_reply
from corral.protocol.api.requests import Cancel, Inspect, Launch, Renew, Wait
from corral.protocol.api.results import Operation
lazy from corral.client.environment import capture_environment
lazy from corral.client.event_follower import EventFollower
lazy from corral.client.options import OnEvent


async def execute_request(
    connection: DaemonConnection, request: Launch, options: Mapping[str, Any]
) -> Operation:
    """Send `request`, which was built from `options`, and wait for its Operation."""
    connection = connection.with_host(options.get("host"))
    caller = capture_environment(options.get("env"))
    if options.get("cwd") is not None and not connection.host:
        await _require_directory(connection, getattr(request, "cwd", "/"), options.get("key"))
    lease_s = request.limits.lease if options.get("renew", True) else None
    if lease_s and not request.wait:
        if not connection.host:
            raise make_invalid_error("lease", "no client renews it after a detach. Use a timeout")
        request, lease_s = replace(request, limits=replace(request.limits, hub_renews=True)), None
    on_event = options.get("on_event") if request.wait else None
    try:
        with await connection.open_calls(request) as calls:
            calls.send_request(request, caller)
            return await _receive_result(calls, request, lease_s, on_event)
    except connection.transport.interrupt_type as interrupt:
        await cancel_after_interrupt(connection, request.key, interrupt)
        raise


async def wait_for_result(
    connection: DaemonConnection, request: Wait, on_event: OnEvent | None
) -> Operation:
    with await connection.open_calls(request) as calls:
        calls.send_request(request)
        return await _receive_result(calls, request, None, on_event)


async def cancel_after_interrupt(
    connection: DaemonConnection, key: str, interrupt: BaseException
) -> None:
    """Cancel `key`, and wait until its processes have exited. A second interrupt forces."""

    async def send_cancel(force: bool) -> Operation:
        request = Cancel(key, force)
        call = partial(connection.call, request, OperationReply)
        return (await connection.transport.run_shielded(request, call)).operation

    try:
        try:
            operation = await send_cancel(force=False)
        except connection.transport.interrupt_type:
            operation = await send_cancel(force=True)
    except CorralError as error:
        interrupt.add_note(f"corral could not cancel {key!r}: {error}")
    else:
        if operation.outcome != "settled":
            interrupt.add_note(f"corral canceled {key!r}, which is {operation.outcome}.")


async def _require_directory(connection: DaemonConnection, cwd: str, key: str | None) -> None:
    """A repeat of `key` gets its result even if `cwd` has been removed, as by `archive`."""
    if os.path.isdir(cwd):
        return
    if key is None or not (await connection.call(Inspect(key), OperationReply)).operation.phases:
        raise make_invalid_error("cwd", f"there is no directory {cwd!r}")


async def _receive_result(
    calls: PendingCalls, request: Launch | Wait, lease_s: float | None, on_event: OnEvent | None
) -> Operation:
    follower = EventFollower(calls, request.key, on_event) if on_event else None
    if lease_s:
        calls.send_request(Renew(request.key), delay_s=lease_s / 3)
    while True:
        answered_request, reply = await calls.receive_reply()
        if answered_request is request:
            break
        if lease_s and isinstance(answered_request, Renew):
            calls.send_request(answered_request, delay_s=lease_s / 3)
        elif follower:
            await follower.handle_reply(reply)
    operation = check_reply(reply, OperationReply).operation
    is_first_run = not (operation.repeated or isinstance(request, Wait))
    if follower and operation.agent_id and (is_first_run or follower.has_seen_pending):
        # `daemon stop` may have ended the turn. Only a joined host's log needs a running daemon.
        calls.can_start_daemon = bool(operation.host) and not operation.fenced
        await follower.drain_events(operation.agent_id, operation.started_at or 0)
    return operation
