"""The I/O actor that writes a session's checkpoint, and only then sends the session's messages."""

import contextlib
import functools
import itertools
import shutil
from collections.abc import Iterator
from typing import assert_never

import msgspec
from msgspec.structs import replace

from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.session.answer import join_answer_tail
from corral.actors.session.check_messages import CHECKS, RunCheck
from corral.actors.session.io.checkpoint_file import CheckpointFile, PrunedAgents
from corral.actors.session.messages import (
    AnswerLoaded,
    Checkpoint,
    NotStored,
    ReadAnswer,
    Restore,
    Restored,
    SessionStopped,
)
from corral.actors.session.state import decode_state, get_unknown_process_name
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.os_errors import get_advice
from corral.protocol.api.results import Event
from corral.protocol.messages import keepers
from corral.protocol.messages.base import STATUS_INDEX, Message, Send, get_session_address
from corral.protocol.messages.workspaces import Evict, Evicted
from corral.protocol.storage.home import Home

RETRY_INTERVAL_S = 0.5
_PRUNE_BATCH_SIZE = 128  # agents per transaction; other messages are handled between batches

_encode_lines = msgspec.json.Encoder().encode_lines
_decode_event = msgspec.json.Decoder(Event).decode


class SessionStore(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._home = home
        self._files: dict[str, CheckpointFile] = {}
        self._pruned = PrunedAgents(home.state / "pruned-agents.v1.sqlite3")
        # Agents whose last write failed, with the messages that wait for it to succeed.
        self._deferred: dict[str, list[Send]] = {}
        self._stopped_ids: set[str] = set()  # agents in `_deferred` without a session
        self._is_retry_scheduled = False

    def handle(self, message: Checkpoint | Restore | ReadAnswer | SessionStopped | Evict) -> None:
        match message:
            case Checkpoint():
                self._write_checkpoint(message)
            case Restore(agent_id):
                self._restore_session(agent_id)
            case ReadAnswer(check=RunCheck() as check):
                self._context.send(CHECKS, replace(check, answer=self._read_answer(message).text))
            case ReadAnswer(agent_id):
                self._context.send(get_session_address(agent_id), self._read_answer(message))
            case SessionStopped(agent_id):
                self._stopped_ids.add(agent_id)
                self._release_file(agent_id)
                self._context.send(STATUS_INDEX, message)
            case Evict():
                self._evict_batch(message, 0, [])
            case _:
                assert_never(message)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._pruned.close()

    def _load_file(self, agent_id: str) -> CheckpointFile:
        return self._files.get(agent_id) or CheckpointFile(
            self._home.get_event_log_path(agent_id), self._pruned.load_checkpoint(agent_id)
        )

    def _restore_session(self, agent_id: str) -> None:
        try:
            file = self._files[agent_id] = self._load_file(agent_id)
        except OSError:
            retry = functools.partial(self._restore_session, agent_id)
            return self._context.call_at(self._context.clock.now() + RETRY_INTERVAL_S, retry)
        self._stopped_ids.discard(agent_id)
        self._flush_file(agent_id)
        state, error = file.state, file.error or _get_decode_error(file.state)
        if error:
            state = None
            # The keeper client reports this directory at each start, until the agent is resolved.
            with contextlib.suppress(OSError):
                (self._home.keepers / get_unknown_process_name(agent_id)).mkdir(mode=0o700)
        restored = Restored(state, file.seq, file.log_intact, error)
        self._context.send(get_session_address(agent_id), restored)

    def _release_file(self, agent_id: str) -> None:
        file = self._files[agent_id]
        if agent_id not in self._deferred:  # otherwise its state exists only in memory
            with contextlib.suppress(OSError):
                file.shrink_slots()
            del self._files[agent_id]
            self._stopped_ids.remove(agent_id)
        file.close()

    def _flush_file(self, agent_id: str) -> None:
        try:
            self._files[agent_id].flush_pending()
        except OSError:
            self._schedule_retry(agent_id)
        else:
            self._send_deferred(agent_id)

    def _send_deferred(self, agent_id: str) -> None:
        for send in self._deferred.pop(agent_id, ()):
            self._context.send(send.to, send.message)

    def _schedule_retry(self, agent_id: str) -> None:
        self._deferred.setdefault(agent_id, [])
        if not self._is_retry_scheduled:
            self._is_retry_scheduled = True
            self._context.call_at(self._context.clock.now() + RETRY_INTERVAL_S, self._retry_writes)

    def _retry_writes(self) -> None:
        self._is_retry_scheduled = False
        for agent_id in list(self._deferred):
            self._flush_file(agent_id)
            if agent_id in self._stopped_ids:
                self._release_file(agent_id)

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        file, events = self._files[checkpoint.agent_id], checkpoint.events
        try:
            file.write(checkpoint.state.data, _encode_lines(events), file.seq + len(events))
        except OSError as error:
            self._schedule_retry(checkpoint.agent_id)
            self._handle_write_failure(checkpoint, error)
        else:
            self._send_deferred(checkpoint.agent_id)
            for send in checkpoint.then:
                self._context.send(send.to, send.message)

    def _handle_write_failure(self, checkpoint: Checkpoint, error: OSError) -> None:
        """Reject new work and defer the release of keeper data. Send the rest, such as stops."""
        for send in checkpoint.then:
            if _is_work_start(send.message):
                message = f"Cannot write to {self._home.agents}: {error.strerror}. "
                error_info = ErrorInfo(ErrorCode.STORAGE_FAILED, message + get_advice(error))
                self._context.send(get_session_address(checkpoint.agent_id), NotStored(error_info))
            elif isinstance(send.message, keepers.AckOutput | keepers.Discard):
                self._deferred[checkpoint.agent_id].append(send)
            else:
                self._context.send(send.to, send.message)

    def _read_answer(self, request: ReadAnswer) -> AnswerLoaded:
        file = self._files[request.agent_id]
        last_seq = file.seq if request.until is None else request.until
        seq = request.after

        def read_texts() -> Iterator[str]:
            nonlocal seq
            # A power loss can leave a hole in the log.
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                for line in itertools.islice(file.read_lines(seq), max(last_seq - seq, 0)):
                    event = _decode_event(line)
                    if event.seq != seq + 1:  # pruned
                        break
                    seq = event.seq
                    if event.type == "text" and event.text:
                        yield event.text

        text = join_answer_tail(read_texts())
        return AnswerLoaded(text, log_intact=seq >= last_seq)

    def _evict_batch(self, request: Evict, start: int, evicted_ids: list[str]) -> None:
        end = start + _PRUNE_BATCH_SIZE
        logs = list(filter(self._is_evictable, request.logs[start:end]))
        directories = list(filter(self._is_evictable, request.directories[start:end]))
        if request.dry_run:
            evicted_ids += logs + directories
        else:
            evicted_ids += self._prune_agents(logs)
            evicted_ids += filter(self._remove_directory, directories)
        if end < max(len(request.logs), len(request.directories)):
            resume = functools.partial(self._evict_batch, request, end, evicted_ids)
            self._context.call_at(self._context.clock.now(), resume)
        else:
            self._context.send(request.requester, Evicted(tuple(evicted_ids)))

    def _is_evictable(self, agent_id: str) -> bool:
        return agent_id in self._stopped_ids or agent_id not in self._files

    def _prune_agents(self, agent_ids: list[str]) -> list[str]:
        """Replace each agent's directory with a row. Return the agents whose output is deleted."""
        files = {}
        for agent_id in agent_ids:
            with contextlib.suppress(OSError):
                # A row would hide the error from the session, which must quarantine the agent.
                if not (file := self._load_file(agent_id)).error:
                    files[agent_id] = file
        checkpoints = {agent_id: (file.seq, file.state) for agent_id, file in files.items()}
        if not checkpoints or self._pruned.save_checkpoints(checkpoints):
            return list(filter(self._remove_directory, files))
        pruned_ids = []
        for agent_id, file in files.items():  # the disk is full: free space for the rows
            with contextlib.suppress(OSError), contextlib.closing(file):
                file.delete_output()
                pruned_ids.append(agent_id)
        if self._pruned.save_checkpoints(checkpoints):
            return list(filter(self._remove_directory, files))
        return pruned_ids

    def _remove_directory(self, agent_id: str) -> bool:
        directory = self._home.get_event_log_path(agent_id).parent
        try:
            directory.rename(self._home.trash / agent_id)  # large files are slow to unlink
        except OSError:  # a directory entry can need disk space too
            shutil.rmtree(directory, ignore_errors=True)
            if directory.exists():
                return False
        self._send_deferred(agent_id)
        self._files.pop(agent_id, None)
        self._stopped_ids.discard(agent_id)
        return True


def _get_decode_error(state: bytes | None) -> str | None:
    try:
        if state:
            decode_state(state)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return str(error)[:200]
    return None


def _is_work_start(message: Message) -> bool:
    return isinstance(message, keepers.Start) or (
        isinstance(message, keepers.Write) and message.begins_turn
    )
