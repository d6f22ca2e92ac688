"""Real agents use the sandbox's proxy, and reach only servers on loopback through it."""

import re

from tests.real_agents.agent_env import AGENTS, DUMMY_KEY, write_file
from tests.real_agents.harness import select_agents
from tests.support.http_server import RecordingServer
from tests.support.namespaces import Namespace
from tests.support.processes import wait_until

API_HOSTS = {
    "claude": "api.anthropic.com",
    "codex": "api.openai.com",
    "gemini": "generativelanguage.googleapis.com",
    "opencode": "api.anthropic.com",
}


@select_agents("claude", "codex", "gemini", "opencode", "copilot", "qwen")
def test_base_url_is_reached_through_the_proxy_and_other_hosts_are_noted(agent, model, home):
    agent.env |= AGENTS[agent.name](home.root / "user", f"http://model.test:{model.port}")
    (home.root / "hosts").write_text("127.0.0.1 localhost model.test\n")
    command = "node -e 'fetch(\"https://packages.test\").catch(() => {})'"
    with Namespace(home) as namespace:
        namespace.run_shell('mount --bind "$1" /etc/hosts', home.root / "hosts")
        home.json("daemon", "start")
        operation = agent.run(f"RUN {command}", sandbox=True, timeout=120).check()
    hosts = set(re.findall(r"--allow-host ([\w.]+)", " ".join(operation.notes)))
    # opencode installs its plugin API from its package registry.
    assert {host for host in hosts if not host.startswith("registry.")} == {"packages.test"}


@select_agents(*API_HOSTS)
def test_default_api_host_is_allowed(agent, home):
    user_home = home.root / "user"
    agent.env = {name: value for name, value in agent.env.items() if "BASE_URL" not in name}
    write_file(user_home / ".codex/config.toml", "")
    write_file(user_home / ".codex/auth.json", {"OPENAI_API_KEY": DUMMY_KEY})
    write_file(user_home / ".config/opencode/opencode.json", {"enabled_providers": ["anthropic"]})
    with RecordingServer() as proxy:
        proxy.tunnel_status = 503
        agent.env |= {
            "https_proxy": f"http://127.0.0.1:{proxy.port}",
            "ANTHROPIC_API_KEY": DUMMY_KEY,
        }
        agent.run("SAY hi", sandbox=True, key="k", wait=False)
        expected = f"CONNECT {API_HOSTS[agent.name]}:443"
        wait_until(lambda: expected in proxy.get_request_lines(), expected, 120)
        agent.client.cancel("k", force=True)
