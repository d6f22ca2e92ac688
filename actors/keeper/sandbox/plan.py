"""Turns a Confinement into the SandboxSpec of a launch. It runs in the daemon."""

import errno

from corral.actors.keeper.records import LaunchSpec
from corral.actors.keeper.sandbox import delegation, mounts
from corral.actors.keeper.sandbox.network_plan import plan_network
from corral.actors.keeper.sandbox.view import SandboxView
from corral.actors.keeper.sandbox_spec import SandboxSpec
from corral.protocol.api.os_errors import get_advice
from corral.protocol.api.requests import CallerEnvironment
from corral.protocol.config.file import Provider
from corral.protocol.messages.keepers import Start
from corral.protocol.storage.home import Home


def confine_launch(
    launch: LaunchSpec,
    start: Start,
    provider: Provider | None,
    caller: CallerEnvironment,
    home: Home,
) -> None:
    """Set `launch.sandbox`, and reduce `launch.environ` to what the sandbox may see."""
    confinement = start.confinement
    assert confinement
    spec = SandboxSpec()
    view = SandboxView(launch, confinement, home)
    try:
        if start.environment_source:
            view.load()
        else:
            environ = launch.environ  # before the filter
            view.create(provider, {*caller.added, *start.variables, *start.required_variables})
            spec.network = plan_network(launch, confinement.sandbox, provider, environ, home)
        view.fill_spec(spec)
    except OSError as error:
        if error.filename is None or error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # a shortage fails the launch, as it does without a sandbox
        raise mounts.make_error(
            f"{error.filename}: {error.strerror}. {get_advice(error)}"
        ) from None
    launch.environ[b"CORRAL_SANDBOX"] = bytes(home.state)
    if argv := confinement.delegation_command:
        spec.delegation_command = delegation.build_server_command(
            argv, caller.environ, caller.added
        )
        spec.mount_arguments[:0] = delegation.build_mount_arguments()
    launch.sandbox = spec
