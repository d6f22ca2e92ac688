"""A job's sandbox, within the limits of its worker and of the host's config.toml."""

from tests.integration.sandbox.test_policy import expose_scripted_agent
from tests.integration.temporal.test_worker import get_root_failure


def test_job_gets_a_sandbox_that_it_cannot_widen(temporal, fleet, home, scripted):
    def run_job(prompt, **options):
        handle = fleet.start_agent(prompt, unanswered="deny", **options)
        return temporal.run_coroutine(handle.result())

    read_marker = expose_scripted_agent(home, scripted)
    fleet.start_worker(home)
    assert run_job(read_marker, max_memory="1G")["text"] == "visible"
    assert run_job(read_marker, sandbox=True, allow_host="a.example")["text"] == "hidden"
    assert len(run_job("ask read\nask execute", sandbox=True)["denied"]) == 1  # `edits` at most
    home.configure({"sandbox.default": True})
    assert run_job(read_marker, sandbox=False)["text"] == "hidden"
    error = get_root_failure(temporal, fleet.start_agent("say hi", allow_host="a.example"))
    assert "requires its sandbox" in error.message
