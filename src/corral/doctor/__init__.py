"""`corral doctor`: lists problems and their fixes. It starts no daemon and repairs nothing."""

from corral.client.blocking import Client
from corral.doctor import daemon, files, hub, journal, programs, sandbox
from corral.doctor.findings import Finding, Report
from corral.protocol.api.errors import CorralError
from corral.protocol.config.file import ConfigFile
from corral.protocol.storage.home import Home


def run_checks(home: Home) -> Report:
    config, config_finding = _read_config(home)
    with Client(home.root) as client:
        daemon_status = daemon.poll_status(client)
        findings = [
            *daemon.check_health(home, daemon_status),
            daemon.check_containment(daemon_status),
            config_finding,
            sandbox.check_sandbox(config.last_good.is_sandbox_default),
            *programs.check_programs(
                config.last_good, is_config_valid=config_finding.status == "ok"
            ),
            *files.check_permissions(home),
            *files.check_disk(home, config.last_good),
            *journal.check_journal(home.journal, daemon_status.running),
            *daemon.check_quarantined_agents(client, daemon_status),
            *hub.check_connections(home, client, daemon_status),
        ]
    return Report(all(finding.status != "failure" for finding in findings), tuple(findings))


def _read_config(home: Home) -> tuple[ConfigFile, Finding]:
    config = ConfigFile(home.config)
    try:
        config.read()
    except CorralError as error:
        return config, Finding("config", "failure", error.message)
    return config, Finding(
        "config", "ok", f"{home.config}, with defaults for the settings that it omits"
    )
