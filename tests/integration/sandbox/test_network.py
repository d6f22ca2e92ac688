"""A sandbox's network. Every server is on loopback, and names come from a private /etc/hosts."""

import os
import shlex
import socket
import sys
import uuid

import pytest

from tests.support.http_server import RecordingServer
from tests.support.namespaces import Namespace
from tests.support.processes import wait_until
from tests.support.scripted import ScriptedAgents

FETCH_SCRIPT = """
import sys, urllib.request
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url).read().decode().strip())
    except OSError as error:
        print(getattr(error, "code", "unreachable"))
"""


@pytest.fixture(autouse=True)
def _prepare_home(home, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (home.work / "fetch.py").write_text(FETCH_SCRIPT)


@pytest.fixture
def scripted(tmp_path):
    """Its state directory is in the workspace, which a sandbox may write."""
    (tmp_path / "work").mkdir()
    return ScriptedAgents(tmp_path / "work/scripted")


@pytest.fixture
def server():
    with RecordingServer() as server:
        yield server


@pytest.fixture
def define_host_names(home):
    """Makes api.test and www.cache.test resolve to 127.0.0.1."""
    (home.root / "hosts").write_text("127.0.0.1 localhost api.test www.cache.test\n")
    with Namespace(home) as namespace:
        namespace.run_shell('mount --bind "$1" /etc/hosts', home.root / "hosts")
        yield


def build_fetch_step(*urls):
    return f"sh {shlex.join([os.path.realpath(sys.executable), '-I', 'fetch.py', *urls])}"


def run_prompt(home, prompt, *options, code=0, **cli_options):
    return home.json("run", prompt, "-p", "scripted", *options, code=code, **cli_options)


def test_host_loopback_and_abstract_sockets_are_unreachable(home, server, switch_user):
    name = f"test-{uuid.uuid4().hex[:8]}"
    connect = f"import socket; print(socket.socket(socket.AF_UNIX).connect_ex('\\0{name}') == 0)"
    prompt = build_fetch_step(f"http://127.0.0.1:{server.port}/")
    prompt += f"\nsh {shlex.join([os.path.realpath(sys.executable), '-c', connect])}"
    switch_user()
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX):
        assert run_prompt(home, prompt)["text"].split() == ["outside", "True"]
        assert run_prompt(home, prompt, "--sandbox")["text"].split() == ["unreachable", "False"]
    assert len(server.requests) == 1


def test_two_sandboxes_serve_on_a_port_that_the_host_uses(home, scripted, server):
    (home.work / "serve.py").write_text(
        "import http.server as h, os, sys\n"
        f"server = h.HTTPServer(('127.0.0.1', {server.port}), h.SimpleHTTPRequestHandler)\n"
        "if os.fork() == 0:\n"
        "    os.chdir(sys.argv[1]); os.dup2(os.open(os.devnull, os.O_RDWR), 1); os.dup2(1, 2)\n"
        "    server.handle_request()\n"
    )
    for key in ("first", "second"):
        (home.work / key).mkdir()
        (home.work / key / "index.html").write_text(key)
        steps = [f"sh {os.path.realpath(sys.executable)} serve.py {key}", f"gate {key}"]
        steps.append(build_fetch_step(f"http://localhost:{server.port}/"))
        run_prompt(home, "\n".join(steps), "--sandbox", "--key", key, "--no-wait")
        scripted.wait_for_gate(key)
    for key in ("first", "second"):
        scripted.open_gate(key)
        assert home.json("wait", key)["text"].strip() == key
    assert server.requests == []


def test_allowed_loopback_port_is_forwarded(home, server, switch_user):
    switch_user()
    with RecordingServer() as other_server:
        urls = [f"http://{host}:{server.port}/" for host in ("localhost", "127.0.0.1")]
        prompt = build_fetch_step(*urls, f"http://127.0.0.1:{other_server.port}/")
        operation = run_prompt(home, prompt, "--sandbox", f"--allow-host=localhost:{server.port}")
    assert operation["text"].split() == ["outside", "outside", "unreachable"]


def test_base_url_is_reachable_for_the_agent_but_not_for_its_check(home, scripted, server):
    url = f"http://127.0.0.1:{server.port}/v1"
    home.add_provider("scripted", scripted.command, {"MODEL_BASE_URL": url})
    step = build_fetch_step(url)
    check = f"{step.removeprefix('sh ')} | grep -x unreachable"
    assert run_prompt(home, step, "--sandbox", "--verify", check)["text"].strip() == "outside"
    assert len(server.requests) == 1


def test_blocked_host_is_named_in_each_turn_that_requests_it(home, server, switch_user):
    switch_user()
    prompt = build_fetch_step(*["http://packages.test/"] * 2)
    agent_id = home.json("create", "-p", "scripted", "--sandbox")["agent_id"]
    for _ in range(2):
        operation = home.json("send", agent_id, prompt)
        assert operation["text"].split() == ["403", "403"]
        [note] = operation["notes"]
        assert "--allow-host packages.test" in note
    assert not home.json("send", agent_id, "say hi").get("notes")
    assert "--allow-host packages.test" in home.cli("logs", agent_id).stdout


@pytest.mark.usefixtures("define_host_names")
def test_allowed_name_with_a_private_address_needs_that_address_allowed(home, server):
    prompt = build_fetch_step(
        *(f"http://{h}:{server.port}/" for h in ("api.test", "www.cache.test"))
    )
    options = ("--sandbox", "--allow-host", "api.test", "--allow-host", "*.cache.test")
    operation = run_prompt(home, prompt, *options)
    assert operation["text"].split() == ["403", "403"]
    assert f"--allow-host 127.0.0.1:{server.port}" in operation["notes"][0]
    operation = run_prompt(home, prompt, *options, "--allow-host", f"127.0.0.1:{server.port}")
    assert operation["text"].split() == ["outside", "outside"]


@pytest.mark.usefixtures("define_host_names")
@pytest.mark.parametrize("last_step", ["gate done", "exit 0"])
def test_network_and_blocked_hosts_survive_the_daemon(home, scripted, server, last_step):
    urls = [f"http://{host}:{server.port}/" for host in ("api.test", "127.0.0.1", "packages.test")]
    steps = ["gate start", build_fetch_step(*urls), "end end_turn", "sh touch fetched", last_step]
    options = ("--allow-host", "api.test", "--allow-host", f"127.0.0.1:{server.port}")
    run_prompt(home, "\n".join(steps), "--sandbox", *options, "--key", "k", "--no-wait")
    scripted.wait_for_gate("start")
    home.kill_daemon()
    scripted.open_gate("start")
    wait_until((home.work / "fetched").exists)
    if last_step == "exit 0":
        wait_until(lambda: list(home.path.glob("state/keepers/*/exit")))
    scripted.open_gate("done")
    operation = home.json("wait", "k")
    assert operation["text"].split() == ["outside", "outside", "403"]
    assert "--allow-host packages.test" in operation["notes"][0]


@pytest.mark.usefixtures("define_host_names")
def test_callers_proxy_is_used_and_its_password_stays_outside(home, server):
    proxy_url = f"http://user:p%40ss@127.0.0.1:{server.port}"
    urls = (f"http://api.test:{server.port}/a", f"http://www.cache.test:{server.port}/b")
    prompt = f"{build_fetch_step(*urls)}\nsh env | grep -c p%40ss"
    options = ("--allow-host", "*.test", "--allow-host", f"127.0.0.1:{server.port}")
    env = {"http_proxy": proxy_url, "NO_PROXY": "other.example, .cache.test"}
    operation = run_prompt(home, prompt, "--sandbox", *options, env=env)
    assert operation["text"].split() == ["outside", "outside", "0"]
    assert server.get_request_lines() == [f"GET {urls[0]}", "GET /b"]
    assert server.requests[0][1]["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"


def test_unsupported_proxy_of_the_caller_is_refused(home, scripted, server):
    env = {"ALL_PROXY": f"socks5://user:secret@127.0.0.1:{server.port}"}
    result = home.cli("run", "say hi", "-p", "scripted", "--sandbox", env=env)
    assert (result.code, scripted.read_prompts()) == (2, [])
    assert "ALL_PROXY" in result.stderr and "secret" not in result.stderr


def test_connections_beyond_the_limit_wait_and_are_served(home, server):
    (home.work / "flood.py").write_text(
        "import socket\n"
        f"streams = [socket.create_connection(('127.0.0.1', {server.port})) for _ in range(300)]\n"
        "for stream in streams:\n"
        "    with stream, stream.makefile('rb') as response:\n"
        "        stream.sendall(b'GET / HTTP/1.0\\r\\n\\r\\n')\n"
        "        assert response.read().endswith(b'outside\\n')\n"
    )
    options = ("--sandbox", "--allow-host", f"127.0.0.1:{server.port}")
    home.json("exec", *options, "--json", "--", sys.executable, "flood.py")
    assert len(server.requests) == 300
