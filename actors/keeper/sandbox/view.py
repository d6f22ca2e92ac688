"""Assembles the files and the variables that a sandboxed command sees. It runs in the daemon."""

import os
import pickle
import shlex
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from corral.actors.keeper import command
from corral.actors.keeper.records import LaunchSpec
from corral.actors.keeper.sandbox import agent_files, environment, git, logins, mounts
from corral.actors.keeper.sandbox.agent_profiles import get_agent_profile
from corral.actors.keeper.sandbox.git.layout import get_directory, mark_writable
from corral.actors.keeper.sandbox.git.settings_marker import record_protected
from corral.actors.keeper.sandbox.mount_table import MountTable, is_within
from corral.actors.keeper.sandbox.toolchains import Toolchains
from corral.actors.keeper.sandbox_spec import SandboxSpec
from corral.protocol.config.file import Provider
from corral.protocol.config.settings_paths import AGENT_SETTINGS_PATHS
from corral.protocol.messages.keepers import Confinement
from corral.protocol.storage.home import Home


class SandboxView:
    """Serves one launch."""

    def __init__(self, launch: LaunchSpec, confinement: Confinement, home: Home) -> None:
        self._launch = launch
        self._confinement = confinement
        self._home = home
        self._directory = home.sandboxes / confinement.name
        self._agent_table_path = self._directory / "agent-mounts"
        self._table = MountTable(str(self._directory))
        self._logins: list[logins.LoginPaths] = []

    def load(self) -> None:
        """Give a terminal its agent's mounts, since the agent chooses its PATH and its program."""
        self._table = self._read_agent_table()

    def create(self, provider: Provider | None, explicit_names: Collection[str]) -> None:
        """Filter the launch's environment, and choose the mounts."""
        launch, confinement, home, table = self._launch, self._confinement, self._home, self._table
        profile, caller_environ = get_agent_profile(provider), launch.environ
        variables = {
            os.fsdecode(name): os.fsdecode(value) for name, value in launch.environ.items()
        }
        if not os.path.isabs(variables.get("HOME", "")):
            variables["HOME"] = str(Path.home())
        caller_variables = variables
        names = {*explicit_names, *agent_files.list_key_variables(profile, variables)}
        names.update([*provider.env, *provider.default_env] if provider else ())
        variables = environment.filter_variables(variables, profile, names)
        launch.environ = {
            os.fsencode(name): os.fsencode(value) for name, value in variables.items()
        }

        user_home, root = os.path.realpath(variables["HOME"]), git.find_root(confinement.workspace)
        user_homes = [user_home, os.path.realpath(Path.home())]
        if any(is_within(path, root) for path in user_homes):
            raise mounts.make_error(
                f"the workspace {root} holds your home directory, whose settings run outside the "
                "sandbox. Give --cwd a project's directory."
            )
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        self._directory.touch()  # `gc` deletes it by its age
        mounts.add_granted_paths(table, confinement, root, home)
        mounts.add_system(table, user_home, variables)
        checkouts = mounts.list_other_checkouts(root, user_home)
        excluded_paths = [*checkouts, *mounts.list_corral_paths(home)]
        table.hide([*excluded_paths, *(path for path in user_homes if path != "/")])

        toolchains = Toolchains(table, user_home, excluded_paths)
        toolchains.expose_search_path(variables)
        self._expose_command(toolchains, provider)
        for name in filter(variables.__contains__, environment.FILE_VARIABLES):
            table.expose(os.path.join(confinement.workspace, variables[name]))
        self._write_profile(user_home, variables.get("PATH", os.defpath))

        projects = [confinement.workspace, *checkouts[:1]]
        files = agent_files.AgentFiles(table, home.conversations / confinement.name, projects)
        for path, directory in agent_files.locate_directories(profile, variables):
            files.mount_directory(path, directory, confinement.session_id)
        self._logins = files.logins

        mounts.protect_programs(table, confinement, root, home)
        # They are often links into a repository of dotfiles, which may be the workspace.
        mounts.protect_with_targets(table, agent_files.list_user_settings(table, caller_variables))
        table.add_arguments(git.build_mounts(home, root, caller_environ))
        self._record_protected_settings(root)
        for path in filter(os.path.isdir, (*confinement.add_dir, *confinement.sandbox.write)):
            mark_writable(home.repositories, Path(path).resolve())
            self._record_protected_settings(os.path.realpath(path))
        # So that a write to one of them fails, and does not just vanish in a private directory.
        table.hide([*excluded_paths, os.path.realpath(home.config.parent)])
        mounts.mount_projects(table)
        table.mount_parents()
        if provider and provider.command:  # an agent, and not a check or a command
            logins.replace_file(str(self._agent_table_path), pickle.dumps(table))
        elif self._agent_table_path.exists():
            self._share_private_directories()

    def fill_spec(self, spec: SandboxSpec) -> None:
        self._table.hide(filter(self._table.is_exposed, mounts.list_host_sockets()))
        if os.geteuid() == 0:
            self._table.hide(mounts.list_root_secrets())
        self._table.mount_parents()
        spec.mount_ids = self._table.identify_sources()
        spec.mount_arguments = self._table.build_arguments()
        spec.logins = self._logins
        if self._table.missing_settings:
            self._mount_placeholders(spec)

    def _record_protected_settings(self, root: str) -> None:
        table, repositories = self._table, self._home.repositories
        protected_names = [
            name
            for name in AGENT_SETTINGS_PATHS
            if (path := f"{root}/{name}") in table.missing_settings or not table.is_writable(path)
        ]
        record_protected(get_directory(repositories, Path(root)), protected_names)

    def _mount_placeholders(self, spec: SandboxSpec) -> None:
        source = self._directory.resolve() / "placeholder"
        source.mkdir(exist_ok=True)
        if not (ignore_file := source / ".gitignore").exists():
            ignore_file.write_text("*\n")  # or else `git clean` and `git stash -u` fail on it
        status = source.stat()
        for path in self._table.missing_settings:
            parent = os.path.dirname(path)
            if not (parent in self._table.mounts or parent in spec.placeholders):
                spec.placeholders.append(parent)
                spec.mount_arguments += ["--bind", parent, parent]  # so that it cannot be renamed
            spec.placeholders.append(path)
            spec.mount_arguments += ["--ro-bind", str(source), path]
            spec.mount_ids[path] = (status.st_dev, status.st_ino)

    def _read_agent_table(self) -> MountTable:
        table: MountTable = pickle.loads(self._agent_table_path.read_bytes())
        return table

    def _share_private_directories(self) -> None:
        """A check sees what its agent has put in the parents of the agent's own directories."""
        agent_table = self._read_agent_table()
        for path, mount in agent_table.mounts.items():
            is_shared = is_within(mount.source, str(self._directory))
            if is_shared and self._table.find_mount(path)[1].kind == "private":
                self._table.mounts.setdefault(path, mount)

    def _expose_command(self, toolchains: Toolchains, provider: Provider | None) -> None:
        launch = self._launch
        with suppress(command.LaunchError):  # the keeper reports it
            program = command.locate_program(launch.argv[0], launch.cwd, launch.environ)
            toolchains.expose_program(os.fsdecode(os.path.join(launch.cwd, program)))
        if provider and provider.command:
            # What precedes them is an interpreter that the launch has added.
            for argument in map(os.fsdecode, launch.argv[1 : len(provider.command) + 1]):
                is_configured = argument in provider.command or argument.endswith(
                    f"/{provider.command[0]}"
                )
                if is_configured and os.path.isabs(argument) and os.path.isfile(argument):
                    toolchains.expose_script(argument)
        if self._confinement.delegation_command:  # its relay is a Python script
            toolchains.expose_program(os.path.realpath(sys.executable))

    def _write_profile(self, user_home: str, search_path: str) -> None:
        """Agents run login shells, whose /etc/profile resets PATH for the user's to extend."""
        if (mount := self._table.mounts.get(user_home)) and mount.kind == "private":
            content = os.fsencode(f"export PATH={shlex.quote(search_path)}\n")
            with suppress(IsADirectoryError):
                logins.replace_file(f"{mount.source}/.profile", content)
