"""A stub for the I/O actors whose replies are constant: no settings, prices or files."""

from corral.actors.providers.adapter import Profile
from corral.actors.runtime.interfaces import IOActor
from corral.actors.session import messages
from corral.protocol.messages.base import get_session_address
from corral.protocol.messages.hooks import Ended
from corral.protocol.messages.workspaces import Head, ReadHead


class StubIOActor(IOActor):
    def __init__(self, process):
        self.process = process

    def handle(self, message):
        match message:
            case ReadHead(requester):
                self.process.send(requester, Head())
            case messages.GetProfile(agent_id):
                self.process.send(get_session_address(agent_id), messages.ProfileLoaded(Profile()))
            case messages.GetPrice(agent_id):
                self.process.send(get_session_address(agent_id), messages.PriceLoaded(message))
            case messages.ResolvePermissionFacts(agent_id, number, cwd, paths):
                reply = messages.PermissionFacts(number, cwd, paths, ())
                self.process.clock.call_later(
                    0.001, self.process.deliver_message, get_session_address(agent_id), reply
                )
            case Ended():
                pass  # no hook is configured
            case _:
                raise NotImplementedError(message)
