"""The KEEPERS I/O actor, which connects one kind of owner to the keepers of its process trees."""

import errno
import math
import os
import resource
from functools import partial
from typing import assert_never

from corral.actors.keeper import cgroup, files, process_tree, spool, wire
from corral.actors.keeper.client.channel import convert_identity
from corral.actors.keeper.client.handle import TreeHandle
from corral.actors.keeper.client.launch_spec import LaunchResolver, pin_program
from corral.actors.keeper.client.output_stream import STOP_LEVELS
from corral.actors.keeper.client.pool import KeeperPool, make_launch_error
from corral.actors.keeper.client.recovery import terminate_keeper
from corral.actors.keeper.records import KILL
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.protocol.api.errors import CorralError, ErrorInfo
from corral.protocol.messages.base import Message
from corral.protocol.messages.keepers import (
    AckOutput,
    Adopt,
    CheckPinnedFiles,
    CloseInput,
    Discard,
    Keeper,
    Limit,
    ListProcesses,
    Monitor,
    Pinned,
    PinnedFilesChecked,
    ProcessesListed,
    Spawn,
    Spawned,
    Start,
    Terminate,
    TreeExited,
    TreeFound,
    Write,
    get_owner_address,
)
from corral.protocol.storage.home import Home
from corral.protocol.storage.paths import get_file_id, get_file_stamp

TreeCommand = Start | Write | CloseInput | Limit | Monitor | Terminate | AckOutput | ListProcesses
_MAX_OFFSET = 1 << 62
_DESCRIPTORS_PER_TREE = 5  # its connection and spool, its owner's log and two checkpoints
_RESERVED_DESCRIPTORS = 96  # for the process itself, and for stopping and adopting trees


class KeeperClient(IOActor):
    def __init__(self, context: ActorContext, home: Home, owner_kind: str) -> None:
        self._context = context
        self._keepers_directory = home.keepers
        self._journal, self._journal_id = home.journal, get_file_id(home.journal)
        self._launch_resolver = LaunchResolver(home)
        self._pool = KeeperPool(context, home, prefork=owner_kind == "session")
        self._trees: dict[str, TreeHandle] = {}
        self._discarding: dict[str, TreeHandle] = {}
        self._unflushed: dict[TreeHandle, None] = {}  # an ordered set
        for process in sorted(os.listdir(home.keepers)):
            if process.startswith(f"{owner_kind}-"):
                context.send(get_owner_address(process), TreeFound(process))

    def handle(self, message: Spawn | Adopt | Discard | CheckPinnedFiles | TreeCommand) -> None:
        match message:
            case Spawn(process, raw):
                self._spawn(process, raw)
            case Adopt(process, keeper, offset, raw):
                self._adopt(process, keeper, offset, raw)
            case CheckPinnedFiles(Pinned(process, stamps)):
                unchanged = all(get_file_stamp(path) == stamp for path, stamp in stamps.items())
                self._send_to_owner(process, PinnedFilesChecked(process, unchanged))
            case Discard(process):
                self._discard(process)
            case _:
                tree = self._trees.get(message.process)
                if tree and not tree.has_exited:
                    self._forward_command(tree, message)
                    self._unflushed[tree] = None

    def flush(self) -> None:
        """Send commands in a batch, so that a keeper wakes once for a Limit and its Write."""
        while self._unflushed:
            self._unflushed.popitem()[0].flush()

    def close(self) -> None:
        self._pool.close()
        # Without the journal, no later daemon could account for these trees.
        is_journal_lost = get_file_id(self._journal) != self._journal_id
        for tree in (*self._trees.values(), *self._discarding.values()):
            if is_journal_lost and tree.keeper:
                terminate_keeper(tree.keeper)
            tree.close()

    def _forward_command(self, tree: TreeHandle, message: TreeCommand) -> None:
        match message:
            case Write(_, number, data, begins_turn):
                tree.queue_command(wire.WRITE, wire.WRITE_HEADER.pack(number, begins_turn) + data)
            case AckOutput(_, offset):
                tree.acknowledge_output(offset)
            case Limit(_, deadline, lease_until, grace):
                times = map(self._convert_to_boot_time, (deadline, lease_until))
                body = wire.LIMIT_BODY.pack(*times, grace.interrupt_s, grace.terminate_s)
                tree.queue_command(wire.LIMIT, body)
            case Monitor(_, max_memory, max_processes, is_idle, peers):
                body = wire.MONITOR_HEADER.pack(max_memory or 0, max_processes or 0, is_idle)
                body += b"".join([wire.MONITOR_PEER.pack(*peer) for peer in peers])
                tree.queue_command(wire.MONITOR, body)
            case Start():
                self._start(tree, message)
            case CloseInput():
                tree.queue_command(wire.CLOSE_INPUT, b"")
            case Terminate() if not tree.is_started:
                self._abort_launch(tree)
            case Terminate(_, level, grace):
                tree.terminate(STOP_LEVELS.index(level), (grace.interrupt_s, grace.terminate_s))
            case ListProcesses(process, since):
                pids = tree.list_pids_started_since(self._convert_to_boot_time(since))
                self._send_to_owner(process, ProcessesListed(process, pids))
            case _:
                assert_never(message)

    def _send_to_owner(self, process: str, message: Message) -> None:
        self._context.send(get_owner_address(process), message)

    def _spawn(self, process: str, raw: bool) -> None:
        if tree := self._trees.get(process):
            if tree.keeper and not tree.has_exited:
                self._send_to_owner(process, Spawned(process, tree.keeper))
        elif process not in self._discarding and (keeper := self._read_stored_keeper(process)):
            self._send_to_owner(process, Spawned(process, keeper))
            self._adopt(process, keeper, 0, raw)
        else:
            tree = self._create_handle(process, 0, raw)
            if problem := _check_descriptor_limit(len(self._trees)):
                tree.abort_launch(problem)
            else:
                self._pool.request_keeper(tree.attach_keeper, tree.abort_launch)

    def _start(self, tree: TreeHandle, start: Start) -> None:
        try:
            if not tree.is_started:
                source_tree = self._trees.get(start.environment_source or "")
                launch = self._launch_resolver.resolve(start, source_tree)
                if launch.sandbox and source_tree:
                    launch.sandbox.network_source = source_tree.sandbox_init
                if start.pin:
                    self._send_to_owner(start.process, Pinned(start.process, pin_program(launch)))
                tree.start(launch)
        except CorralError as error:
            self._abort_launch(tree, error.problem)
        except OSError as error:
            self._abort_launch(tree, make_launch_error(error))

    def _abort_launch(self, tree: TreeHandle, problem: ErrorInfo | None = None) -> None:
        self._pool.cancel_request(tree.attach_keeper)
        tree.abort_launch(problem)

    def _adopt(self, process: str, keeper: Keeper, offset: int, raw: bool) -> None:
        tree = self._trees.get(process)
        if not tree or tree.adopted_offset != offset:
            self._remove_handle(process)
            self._create_handle(process, offset, raw).adopt(keeper)

    def _discard(self, process: str) -> None:
        tree = self._remove_handle(process)
        if process in self._discarding:
            return
        keeper = tree.keeper if tree else self._read_stored_keeper(process)

        def remove_files() -> None:
            files.remove_directory(str(self._keepers_directory / process))
            if keeper and keeper.cgroup and self._has_died_in_this_boot(keeper):
                cgroup.remove(keeper.cgroup)  # in case it was killed after writing its exit record

        def remove_after_exit(message: Message) -> None:
            if isinstance(message, TreeExited):
                del self._discarding[process]
                remove_files()

        if keeper is None or (tree and tree.has_exited):
            remove_files()
            return
        # The tree may still be running, and could not be stopped without its files: kill it first.
        directory = self._keepers_directory / process
        discarded_tree = TreeHandle(self._context, directory, _MAX_OFFSET, False, remove_after_exit)
        self._discarding[process] = discarded_tree
        discarded_tree.adopt(keeper)
        discarded_tree.terminate(KILL, (0, 0))

    def _create_handle(self, process: str, offset: int, raw: bool) -> TreeHandle:
        send = partial(self._send_to_owner, process)
        directory = self._keepers_directory / process
        self._trees[process] = TreeHandle(self._context, directory, offset, raw, send)
        return self._trees[process]

    def _remove_handle(self, process: str) -> TreeHandle | None:
        if tree := self._trees.pop(process, None):
            self._pool.cancel_request(tree.attach_keeper)
            tree.close()
        return tree

    def _read_stored_keeper(self, process: str) -> Keeper | None:
        directory = f"{self._keepers_directory}/{process}"
        identity = spool.read_header(directory)[0] if os.path.isdir(directory) else None
        return convert_identity(identity) if identity else None

    def _has_died_in_this_boot(self, keeper: Keeper) -> bool:
        is_same_boot = keeper.boot == self._context.clock.boot
        return is_same_boot and not process_tree.is_alive(keeper.pid, keeper.start_ticks)

    def _convert_to_boot_time(self, timestamp: float | None) -> float:
        return math.inf if timestamp is None else self._context.clock.get_time_since_boot(timestamp)


def _check_descriptor_limit(tree_count: int) -> ErrorInfo | None:
    """Return an error if another tree would leave too few fds for the running ones."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if tree_count * _DESCRIPTORS_PER_TREE <= limit - min(_RESERVED_DESCRIPTORS, limit // 2):
        return None
    cause = f"the daemon's limit of {limit} open files allows only {tree_count - 1} at once"
    return make_launch_error(OSError(errno.EMFILE, cause))
