"""The I/O actor that inspects, reads and writes workspace files on behalf of agents."""

import errno
import itertools
from functools import partial
from typing import assert_never

from corral.actors.keeper.process_tree import read_umask
from corral.actors.providers.services import (
    FileText,
    ReadFile,
    Refused,
    Served,
    ServiceResult,
    WriteFile,
)
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.session.io.agent_paths import open_for_reading, open_for_writing, open_root
from corral.actors.session.io.history import has_new_messages
from corral.actors.session.io.permission_facts import is_parsing_required, resolve_facts
from corral.actors.session.messages import (
    CheckHistory,
    FileUsed,
    HistoryChecked,
    PermissionFacts,
    ResolvePermissionFacts,
    UseFile,
)
from corral.protocol.config.file import ConfigFile, Rule
from corral.protocol.messages.base import get_session_address
from corral.protocol.storage.home import Home

MAX_READ_BYTES = 16 << 20


class WorkspaceFiles(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._home = home
        self._config = ConfigFile(home.config)

    def handle(self, message: ResolvePermissionFacts | UseFile | CheckHistory) -> None:
        reply = partial(self._context.send, get_session_address(message.agent_id))
        run_in_worker = self._context.run_in_worker
        match message:
            case CheckHistory(number=number, history_file=history_file):
                run_in_worker(lambda: HistoryChecked(number, has_new_messages(history_file)), reply)
            case UseFile(number=number):
                run_in_worker(lambda: FileUsed(number, _access_file(message, self._home)), reply)
            case ResolvePermissionFacts(number=number):
                config = self._config.read_or_last_good()
                rules = config.rules + tuple(
                    Rule("allow", command=pattern) for pattern in message.allow_patterns if pattern
                )
                facts = PermissionFacts(number, message.cwd, (), rules, bool(config.hooks))
                if message.paths or message.command_cwd or is_parsing_required(message, facts):
                    run_in_worker(partial(resolve_facts, message, facts, self._home), reply)
                else:
                    reply(facts)
            case _:
                assert_never(message)


def _access_file(request: UseFile, home: Home) -> ServiceResult:
    service = request.service
    try:
        with open_root(request.pid, request.sandboxed_process, home) as root_fd:
            if isinstance(service, ReadFile):
                return _read_file(service, root_fd)
            return _write_file(service, root_fd, read_umask(request.pid))
    except FileNotFoundError:
        return Refused("missing", f"{service.path} does not exist.")
    except OSError as error:
        if error.errno == errno.ELOOP:
            message = f"A symbolic link redirected {service.path} after it was allowed."
            return Refused("denied", message)
        return Refused("failed", f"{service.path}: {error.strerror}")


def _read_file(request: ReadFile, root_fd: int) -> ServiceResult:
    with open(open_for_reading(root_fd, request.path), "rb") as file:
        lines = iter(partial(file.readline, MAX_READ_BYTES + 1), b"")
        skip_count = request.first_line - 1
        content = bytearray()
        for line in itertools.islice(itertools.islice(lines, skip_count, None), request.lines):
            content += line
            if len(content) > MAX_READ_BYTES:
                message = f"The range of {request.path} is over {MAX_READ_BYTES} bytes."
                return Refused("failed", f"{message} Read fewer lines.")
    try:
        return FileText(content.decode())
    except UnicodeDecodeError:  # an edit of lossily decoded text would corrupt the file
        return Refused("failed", f"{request.path} is not UTF-8 text.")


def _write_file(request: WriteFile, root_fd: int, umask: int) -> ServiceResult:
    """Write in place to preserve links, owner and mode."""
    with open(open_for_writing(root_fd, request.path, umask), "wb") as file:
        file.write(request.text.encode())
        file.truncate()
    return Served()
