"""The command that diagnoses problems."""

from corral.cli import exit_codes
from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.protocol.storage.home import Home
from corral.render import format_one_line
lazy from corral.doctor import run_checks

_STATUS_LABELS = {"ok": "ok", "absent": "-", "warning": "WARN", "failure": "FAIL"}


@simple_command
def run_diagnostics(console: Console) -> int:
    """Check agents, containment, the journal, permissions and disk.

    It lists each unknown operation and quarantined agent, with the command that clears it. It
    neither needs nor starts the daemon, and exits with 1 if a problem prevents corral from working.

    \b
      corral doctor
    """
    report = run_checks(Home())
    if console.json:
        console.print_json(report)
    else:
        for finding in report.findings:
            prefix = f"{_STATUS_LABELS[finding.status]:6}{finding.check:13}"
            console.print(prefix + format_one_line(finding.message))
            for command in finding.commands:
                console.print(f"{'':{len(prefix)}}$ {format_one_line(command)}")
    return exit_codes.SUCCESS if report.ok else exit_codes.FAILED
