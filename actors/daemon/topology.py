"""Which process and which thread runs each actor. No other module knows."""

from corral.actors.admission.machine import Admission
from corral.actors.fence.machine import Fence
from corral.actors.gateway.actor import Gateway
from corral.actors.gateway.shutdown import DaemonShutdown
from corral.actors.hooks.actor import Hooks
from corral.actors.hub.process_spec import build_hub_spec
from corral.actors.journal.actor import Journal
from corral.actors.journal.database import Database
from corral.actors.journal.writer import JOURNAL_WRITER, BatchCommitted, CommitBatch, JournalWriter
from corral.actors.keeper.client.actor import KeeperClient
from corral.actors.runtime.event_loop import ProcessSpec
from corral.actors.runtime.interfaces import Callback
from corral.actors.runtime.worker import ThreadedActor
from corral.actors.session.io import build_io_actors
from corral.actors.session.machine import Session
from corral.actors.workspace.git_head import GitHeadReader
from corral.actors.workspace.machine import Workspace
from corral.actors.workspace.queries import QueryMachine
from corral.actors.workspace.runner import JobRunner
from corral.protocol.messages import base
from corral.protocol.messages.hooks import HOOKS
from corral.protocol.storage.home import Home
lazy from corral.actors.batch.machine import BatchMachine
lazy from corral.actors.merge_queue.machine import MergeQueue
lazy from corral.actors.workspace.spare_pools import SparePools


def build_process_specs(
    home: Home, boot: str, client_endpoint: str, on_quit: Callback
) -> list[ProcessSpec]:
    database = Database(home.journal)
    core = ProcessSpec(
        "core",
        machines={
            "fence": lambda key: Fence(key, boot),
            "batch": lambda key: BatchMachine(key),
            base.ADMISSION: lambda _: Admission(),
            base.SHUTDOWN: lambda _: DaemonShutdown(),
        },
        io_actors={
            # The writer opens the database. Later actors flush while it syncs.
            JOURNAL_WRITER: lambda context: ThreadedActor(
                context, lambda send: JournalWriter(send, database), CommitBatch | BatchCommitted
            ),
            base.JOURNAL: lambda context: Journal(context.send, database),
            base.GATEWAY: lambda context: Gateway(context, home, client_endpoint, on_quit),
            base.GIT_HEAD: GitHeadReader,
            HOOKS: lambda context: Hooks(context, home),
        },
    )
    sessions = ProcessSpec(
        "sessions",
        machines={"session": lambda agent_id: Session(agent_id, boot)},
        io_actors=build_io_actors(home),
    )
    workspaces = ProcessSpec(
        "workspaces",
        machines={
            "workspace": lambda workspace_id: Workspace(workspace_id, boot),
            "merge_queue": lambda queue_id: MergeQueue(queue_id, boot),
            "errand": QueryMachine,
            base.SPARES: lambda _: SparePools(),
        },
        io_actors={
            base.JOBS: lambda context: JobRunner(context, home),
            base.KEEPERS: lambda context: KeeperClient(context, home, base.JOBS),
        },
    )
    return [core, sessions, workspaces, build_hub_spec(home)]


def map_actors_to_processes(specs: list[ProcessSpec]) -> dict[str, str]:
    return {kind: spec.name for spec in specs for kind in (*spec.machines, *spec.io_actors)}
