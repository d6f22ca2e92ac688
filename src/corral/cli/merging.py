"""Runs `corral merge` in the foreground, and prints its progress and its results."""

import asyncio
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from corral import render
from corral.cli import exit_codes
from corral.cli.console import Console
from corral.cli.signals import Canceller, raise_on_signal
from corral.client.arguments import get_or_create_key
from corral.client.asynchronous import AsyncClient
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Event, Operation
from corral.render import format_one_line


def merge_in_foreground(
    console: Console, *, wait: bool, key: str | None = None, **arguments: Any
) -> int:
    parent_key, client = get_or_create_key(key), Client()
    canceller = Canceller(lambda force: client.cancel(parent_key, force=force, wait=False))
    with canceller:
        client.daemon_start()
        if canceller.is_signalled:  # a request sent now could precede the cancel
            return exit_codes.CANCELED
        operations = client.merge(key=parent_key, wait=False, **arguments)
        if wait or canceller.is_signalled:
            if key is None and operations and not console.json:
                console.print_note(f"Key: {parent_key}")
            may_prompt = arguments.get("attempts", 1) > 1
            operations = asyncio.run(_wait_for_merges(console, operations, may_prompt))
        else:
            return _report_detached(console, parent_key, operations)
    with nullcontext() if canceller.is_signalled else raise_on_signal():
        if console.json:
            console.print_json(operations)
        else:
            _print_summary(console, operations)
            if "batch" in arguments:
                _report_skipped_tasks(console, client, arguments["batch"])
    if all(exit_codes.get_turn_exit_code(merge) == exit_codes.SUCCESS for merge in operations):
        return exit_codes.SUCCESS
    return exit_codes.CANCELED if canceller.is_signalled else exit_codes.FAILED


async def _wait_for_merges(
    console: Console, operations: list[Operation], may_prompt: bool
) -> list[Operation]:
    async def wait_for_merge(operation: Operation) -> Operation:
        if operation.outcome != "pending":
            return operation
        name = _get_name(operation)
        on_event = partial(_report_event, console, name) if may_prompt else None
        result = await client.wait(operation.key, on_event=on_event, host=operation.host)
        if len(operations) > 1 and not console.json:
            style = render.STYLES[render.format_state(result)]
            console.print_note(f"{name}: {_format_result(result)}", style)
        return replace(result, repeated=operation.repeated)

    async with AsyncClient() as client:
        return await asyncio.gather(*map(wait_for_merge, operations))


def _report_event(console: Console, name: str, event: Event) -> None:
    if event.type == "permission" and event.status == "pending":
        console.print_permission_request(name, event)
    elif event.type == "turn_started" and not console.json:
        prompt = format_one_line(render.truncate_text(event.text))
        console.print_note(f"{name}: sent back to its agent: {prompt}", "yellow")


def _report_detached(console: Console, parent_key: str, operations: list[Operation]) -> int:
    if console.json:
        console.print_json(operations)
        return exit_codes.SUCCESS
    for operation in operations:
        wait_command = render.format_command("wait", operation.key)
        is_pending = operation.outcome == "pending"
        line = f"Follow it with: {wait_command}" if is_pending else render.format_outcome(operation)
        console.print_note(f"{_get_name(operation)}: {line}")
    console.print(format_one_line(parent_key))
    return exit_codes.SUCCESS


def _print_summary(console: Console, operations: list[Operation]) -> None:
    if not operations:
        return console.print_note("No task of the batch has successful work left to merge.")
    rows = [
        (_get_name(operation), _format_result(operation), (operation.merged_commit or "")[:12])
        for operation in operations
    ]
    console.print_table([("WORKSPACE", "RESULT", "COMMIT"), *rows])
    messages = [
        (_get_name(operation), message)
        for operation in operations
        for message in (*operation.notes, *_format_failure(operation))
    ]
    for line in render.group_messages(messages):
        console.print_note(line)


def _report_skipped_tasks(console: Console, client: Client, batch: str) -> None:
    with suppress(CorralError):  # a batch of an earlier release has no stored plan
        messages = [
            (format_one_line(task.id), f"skipped ({state})")
            for task in client.read_batch(batch).tasks
            if (state := render.format_state(task.operation)) != "succeeded"
        ]
        for line in render.group_messages(messages):
            console.print_note(line, "yellow")


def _format_failure(operation: Operation) -> list[str]:
    is_success = exit_codes.get_turn_exit_code(operation) == exit_codes.SUCCESS
    return [] if is_success else [render.format_outcome(operation)]


def _format_result(operation: Operation) -> str:
    if operation.merged_commit:
        return "merged"
    if operation.outcome == "settled" and operation.result == "failed" and operation.error:
        return operation.error.code
    return "nothing to merge" if operation.result == "succeeded" else render.format_state(operation)


def _get_name(operation: Operation) -> str:
    return format_one_line(operation.branch or operation.key.removeprefix(f"{operation.parent}/"))
