"""Additional work in a keeper's event loop, such as a sandbox's proxy."""

import select

from corral.actors.keeper.client_connection import ClientConnection


class Service:
    """No method may block, except `handle_command_exit` briefly."""

    def register(self, poller: select.poll) -> None:
        """Register the fds to wait for in this iteration."""

    def handle_ready_fds(self, ready_fds: dict[int, int]) -> None:
        """Called in each iteration with the events of all ready fds, and when the tree is empty."""

    def handle_turn_start(self) -> None:
        """Called before the input that begins a turn is written."""

    def send_frames(self, client: ClientConnection) -> None:
        """Called before the client is told of further output, or of the exit."""

    def handle_command_exit(self) -> None:
        """Called once, before the keeper terminates the processes that the command has left."""

    def close(self) -> None:
        """Called when the tree is empty, before the client is told of the exit."""
