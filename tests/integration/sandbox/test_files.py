"""What a sandbox sees of the host's files and variables. Each probe also runs unconfined."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.sandbox.agent_steps import add_provider, run_steps
from tests.support.namespaces import Namespace
from tests.support.processes import wait_until


def write_file(path, content="marker", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(mode)
    return path


def write_program(path, script):
    return write_file(path, f"#!/bin/sh\n{script}\n", 0o755)


def create_repository(path):
    write_file(path / "tracked")
    script = (
        "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm t"
    )
    subprocess.run(["sh", "-c", script], cwd=path, check=True)


@pytest.fixture
def user_home(home):
    (path := home.root / "user").mkdir()
    return path


@pytest.fixture
def run_shell(home, user_home):
    def run_shell(script, *options, sandbox=True, env=None, **popen_options):
        options += ("--sandbox" if sandbox else "--no-sandbox",)
        env = {"HOME": str(user_home), **(env or {})}
        result = home.cli("exec", *options, "--", "sh", "-c", script, env=env, **popen_options)
        assert result.code == 0, result
        return result.stdout

    return run_shell


@pytest.fixture
def list_readable(run_shell):
    """Return the `paths` whose content the sandbox can read. Unconfined, all are readable."""

    def list_readable(paths, *options, **keywords):
        script = "".join(f"grep -sl . {path};" for path in paths) + "true"
        control = run_shell(script, *options, sandbox=False, **keywords)
        assert control.split() == list(map(str, paths))
        return list(map(Path, run_shell(script, *options, **keywords).split()))

    return list_readable


def test_writes_reach_only_the_workspace(home, user_home, run_shell, switch_user):
    outside = [user_home / "new", home.root / "new", home.path / "new", home.path / "state/new"]
    script = "".join(f"touch {path};" for path in outside) + "touch inside"
    switch_user()
    run_shell(script)
    assert (home.work / "inside").exists()
    assert not any(path.exists() for path in outside)
    run_shell(script, sandbox=False)
    assert all(path.exists() for path in outside)


def test_system_is_read_only(run_shell, switch_user):
    switch_user()
    script = "for path in / /usr /etc /opt /sys /var; do test -w $path && echo $path; done; true"
    assert run_shell(script) == ""


def test_home_and_corral_files_are_hidden(home, user_home, list_readable, switch_user):
    paths = [
        write_file(user_home / name) for name in (".ssh/key", "notes", ".claude/settings.json")
    ]
    paths += [write_file(home.root / "other/file"), home.path / "config.toml"]
    paths += [home.path / "state/journal.sqlite3"]
    switch_user()
    assert list_readable(paths) == []


def test_tmp_and_home_are_private_and_shared_with_the_check(run_shell):
    run_shell("echo a >/tmp/marker; echo b >~/marker", "--verify", "cat /tmp/marker ~/marker")
    assert run_shell("cat /tmp/marker ~/marker; true") == ""


def test_worktree_sees_no_other_checkout(home, run_shell, list_readable, switch_user):
    create_repository(home.work)
    untracked = write_file(home.work / ".env")
    switch_user()
    sibling = Path(run_shell("pwd", "--worktree").strip())
    paths = [untracked, home.work / "tracked", sibling / "tracked"]
    assert list_readable([*paths, Path("tracked")], "--worktree") == [Path("tracked")]
    script = f"touch {home.work}/new || touch {sibling}/new || echo refused"
    assert run_shell(script, "--worktree") == "refused\n"


def test_checkouts_and_state_stay_hidden_below_a_readable_directory(home, list_readable):
    create_repository(home.work)
    home.configure({"sandbox.read": [str(home.root)]})
    visible = write_file(home.root / "visible")
    hidden = [home.work / "tracked", home.path / "config.toml", home.path / "state/journal.sqlite3"]
    assert list_readable([visible, *hidden], "--worktree") == [visible]


def test_state_below_a_writable_directory_cannot_be_moved_into_view(home, run_shell):
    home.configure({"sandbox.write": [str(home.root)]})
    script = f"mv {home.path} {home.root}/moved || touch {home.path}/config.toml || echo refused"
    assert run_shell(script) == "refused\n"


def test_subdirectory_has_its_whole_checkout(home, run_shell):
    create_repository(home.work)
    (home.work / "sub").mkdir()
    run_shell("echo changed >../tracked", cwd=home.work / "sub")
    assert (home.work / "tracked").read_text() == "changed\n"


def test_configuration_widens_the_sandbox(home, user_home, run_shell):
    write_file(user_home / "data/file")
    home.configure(
        {"sandbox.read": [str(user_home / "data")], "sandbox.write": [str(user_home / "a/cache")]}
    )
    assert run_shell("touch ~/data/new ~/a/cache/new; cat ~/data/file") == "marker"
    assert (user_home / "a/cache/new").exists()
    assert not (user_home / "data/new").exists()


def test_repository_file_cannot_widen_the_sandbox(home, user_home):
    secret = write_file(user_home / "secret", "s3cret")
    write_file(home.work / "corral.toml", f'[sandbox]\nread = ["{user_home}"]\n')
    create_repository(home.work)
    assert "s3cret" not in home.cli("exec", "--sandbox", "--", "cat", secret).stdout


@pytest.mark.parametrize("name", ["user", "home", "home/state"])
def test_home_or_state_as_workspace_is_refused(home, user_home, name):
    home.cli("ls")
    home.path.joinpath("state").mkdir(exist_ok=True)
    options = {"cwd": home.root / name, "env": {"HOME": str(user_home)}}
    result = home.cli("exec", "--sandbox", "--json", "--", "touch", "new", **options)
    assert "sandbox_unavailable" in result.stdout
    assert not (home.root / name / "new").exists()


def test_toolchains_on_path_work_without_their_neighbors(user_home, run_shell, list_readable):
    write_program(user_home / ".cargo/bin/tool-a", "cat ~/.rustup/toolchains/a")
    write_file(user_home / ".rustup/toolchains/a", "a")
    write_program(user_home / ".pyenv/shims/tool-b", "cat ~/.pyenv/versions/b")
    write_file(user_home / ".pyenv/versions/b", "b")
    write_file(user_home / ".pyenv/libexec/pyenv")
    package = user_home / "apps/node_modules/c"
    write_program(package / "cli.js", f"cat {package}/../dependency")
    write_file(package.parent / "dependency", "c")
    write_program(user_home / ".local/share/d/versions/1", "printf d")
    write_program(user_home / "project/bin/tool-e", "printf e")
    (user_home / "project/.git").mkdir()
    secrets = [".cargo/credentials.toml", ".local/share/keyrings/key", "apps/.env", "key"]
    secrets = [write_file(user_home / name) for name in (*secrets, "project/lib/source")]
    (links := user_home / ".local/bin").mkdir()
    (links / "tool-c").symlink_to(package / "cli.js")
    (links / "tool-d").symlink_to("../share/d/versions/1")
    (links / "not-a-program").symlink_to(user_home / "key")
    names = (".cargo/bin", ".pyenv/shims", ".local/bin", "project/bin", "", "..")
    env = {"PATH": ":".join([*(str(user_home / name) for name in names), os.environ["PATH"]])}
    env["RUSTUP_HOME"] = ""
    script = "touch ~/.cargo/bin/new; sh -lc 'tool-a; tool-b; tool-c; tool-d; tool-e'"
    assert run_shell(script, env=env) == "abcde"
    assert not (user_home / ".cargo/bin/new").exists()
    assert list_readable(secrets, env=env) == []


def test_virtual_environment_outside_the_workspace_works(user_home, run_shell):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user_home / "env"], check=True)
    write_file(next(user_home.glob("env/lib/*/site-packages")) / "library.py", "print('imported')")
    env = {"PATH": f"{user_home}/env/bin:{os.defpath}"}
    assert run_shell("python -m library", env=env) == "imported\n"


def test_planted_links_expose_nothing_to_a_later_launch(home, user_home, run_shell, list_readable):
    secret = write_file(user_home / "private/bin/secret", mode=0o755)
    home.configure({"sandbox.write": [f"{home.work}/cache"], "sandbox.read": [f"{home.work}/data"]})
    for name in ("cache", "data", "tools", ".cursor"):
        (home.work / name).symlink_to(secret.parent)
    env = {"PATH": f"{home.work}/tools:{os.environ['PATH']}"}
    assert list_readable([secret, home.work / "tools/secret"], env=env) == []


def test_existing_agent_settings_in_the_workspace_are_read_only(home, run_shell):
    paths = [write_file(home.work / name) for name in (".claude/settings.json", ".github/hooks/a")]
    script = (
        "echo >.claude/settings.json; echo >.claude/settings.local.json; echo >.github/hooks/a;"
        "mv .claude old-claude; mv .github old-github; true"
    )
    run_shell(script)
    assert [path.read_text() for path in paths] == ["marker", "marker"]
    assert os.listdir(home.work / ".claude") == ["settings.json"]
    run_shell(script, sandbox=False)
    assert not any(path.exists() for path in paths)


@pytest.mark.parametrize("directory", [".", "sub"])
def test_new_agent_settings_cannot_be_created(home, run_shell, switch_user, directory):
    create_repository(home.work)
    (home.work / "sub").mkdir()
    names = [".claude/settings.json", ".mcp.json", ".codex/config.toml", ".github/hooks/a", "plain"]
    script = f"""for name in {" ".join(names)}; do
        rm -rf $name; mv ${{name%%/*}} moved; mkdir -p $(dirname $name)
        echo >$name && echo $name
    done"""
    options = ("--cwd", home.work / directory)
    before = set(home.work.glob("**/*"))
    switch_user()
    assert run_shell(script, *options).split() == ["plain"]
    assert set(home.work.glob("**/*")) - before == {home.work / directory / "plain"}
    assert run_shell(script, *options, sandbox=False).split() == names


def test_placeholders_are_invisible_to_git_and_outlast_other_sandboxes(home, run_shell):
    create_repository(home.work)
    script = "touch started; until [ -e finish ]; do sleep 0.05; done; ! touch .claude/new"
    run_shell(script, "--no-wait", "--key=first")
    wait_until((home.work / "started").exists, "the command to start")
    assert subprocess.check_output(["git", "status", "-s"], cwd=home.work) == b"?? started\n"
    identity = "-c user.name=t -c user.email=t@example.com"
    run_shell(f"git {identity} stash -u && git clean -fd && mkdir .github/workflows")
    (home.work / "finish").touch()
    assert home.cli("wait", "first").code == 0
    assert sorted(os.listdir(home.work)) == [".git", ".github", "finish", "tracked"]
    assert os.listdir(home.work / ".github") == ["workflows"]


@pytest.mark.parametrize("name", [".claude", ".github"])
def test_linked_project_settings_are_refused(home, name):
    (home.work / name).symlink_to(write_file(home.work / "shared/settings.json").parent)
    result = home.cli("exec", "--sandbox", "--json", "--", "rm", name)
    assert f"{name} is a symbolic link" in result.json["error"]["message"]


def test_targets_of_linked_settings_are_read_only(home, user_home, run_shell):
    links = {
        user_home / ".claude/settings.json": write_file(home.work / "claude/settings.json"),
        user_home / ".codex/hooks/a": write_file(home.work / "hook"),
        user_home / ".gemini": write_file(home.work / "gemini/GEMINI.md").parent,
        home.work / ".claude/settings.json": write_file(home.work / "shared.json"),
    }
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    names = "claude/settings.json hook gemini/settings.json shared.json claude/new"
    script = f"for name in {names}; do touch $name && echo $name; done"
    env = dict.fromkeys(("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"), "")
    assert run_shell(script, env=env).split() == ["claude/new"]
    assert run_shell(script, env=env, sandbox=False).split() == names.split()


def test_settings_stay_read_only_as_the_working_directory(home, run_shell):
    write_file(home.work / ".claude/settings.json")
    create_repository(home.work)
    run_shell("! touch settings.json", "--cwd", home.work / ".claude")


def test_user_can_make_settings_writable(home, user_home, run_shell):
    write_file(user_home / ".claude/settings.json")
    (home.work / ".claude").mkdir()
    home.configure({"sandbox.write": [f"{user_home}/.claude", f"{home.work}/.claude"]})
    script = "touch ~/.claude/settings.json .claude/settings.json"
    run_shell(script, env={"CLAUDE_CONFIG_DIR": ""})
    assert (home.work / ".claude/settings.json").exists()


def test_writable_directory_keeps_its_repository_and_project_file(home, run_shell):
    create_repository(directory := home.root / "writable")
    write_file(directory / "corral.toml", "")
    home.configure({"sandbox.write": [str(directory)]})
    names = "corral.toml .git/config .git/new tracked"
    script = f"cd {directory}; for name in {names}; do touch $name && echo $name; done"
    assert run_shell(script).split() == ["tracked"]
    assert run_shell(script, sandbox=False).split() == names.split()


def test_worktree_can_check_out_other_settings(home, run_shell):
    write_file(home.work / ".claude/settings.json")
    create_repository(home.work)
    run_shell("git rm -qr .claude && ! test -e .claude && git reset -q --hard", "--worktree")


def test_host_socket_in_an_exposed_directory_is_unreachable(home, run_shell):
    script = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('s') == 0)"
    command = f'{os.path.realpath(sys.executable)} -c "{script}"'
    home.configure({"sandbox.read": [sys.base_prefix]})
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(home.work / "s"))
        listener.listen()
        assert run_shell(command, sandbox=False) == "True\n"
        assert run_shell(command) == "False\n"


def test_root_cannot_read_private_files_in_etc(home, run_shell):
    private = write_file(home.root / "private", mode=0o600)
    with Namespace(home) as namespace:  # in it, an ordinary user is root
        namespace.run_shell('mount --bind "$1" /etc/shells', private)
        assert run_shell("cat /etc/shells", sandbox=False) == "marker"
        assert run_shell("cat /etc/shells; true") == ""


def test_environment_has_only_basic_and_explicit_variables(run_shell):
    secrets = dict.fromkeys(
        ("GITHUB_TOKEN", "SSH_AUTH_SOCK", "ANTHROPIC_API_KEY", "OTHER"), "s3cret"
    )
    env = {**secrets, "LANG": "C.UTF-8"}
    script = "env; cat /proc/*/environ /proc/*/cmdline; true"
    assert run_shell("env", env=env, sandbox=False).count("s3cret") == len(secrets)
    output = run_shell(script, "--env", "GIVEN=1", "--verify", "! env | grep s3c[r]et", env=env)
    assert "s3cret" not in output
    assert {"GIVEN=1", "LANG=C.UTF-8"} <= set(output.splitlines())


def test_gc_deletes_old_private_files_unless_they_are_in_use(home, run_shell):
    run_shell("touch /tmp/old; mkdir -m 0 /tmp/locked")
    run_shell("touch /tmp/used started; sleep 600", "--no-wait", "--key=used")
    wait_until((home.work / "started").exists, "the command to start")
    for directory in home.path.glob("state/sandboxes/*"):
        os.utime(directory, (0, 0))
    run_shell("touch /tmp/recent")
    home.json("gc")
    names = {path.name for path in home.path.glob("state/sandboxes/*/*/*")}
    assert names & {"old", "used", "recent"} == {"used", "recent"}
    home.json("cancel", "used")


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_path_of_a_terminal_exposes_nothing(home, user_home, is_sandboxed):
    add_provider(home)
    secret = write_file(user_home / "private/bin/secret")
    variables = [{"name": "PATH", "value": f"{secret.parent}:{os.defpath}"}]
    terminal = ("terminal", {"command": f"grep -s . {secret}; true", "env": variables})
    _, (output,) = run_steps(home, ["--sandbox"] * is_sandboxed, terminal)
    assert output == ("" if is_sandboxed else "marker\n")
