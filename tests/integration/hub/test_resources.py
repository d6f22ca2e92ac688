"""Resource limits and `resources` through a hub."""


def test_host_enforces_a_limit_and_reports_resources(fleet, hub, scripted):
    fleet.add_host()
    prompt = "sh for i in 1 2 3 4 5; do sleep 20 & done; wait"
    operation = hub.run(prompt, "scripted", host="h", max_processes=4)
    assert operation.error.code == "resource_limit_exceeded"
    assert operation.resources.cpu_seconds > 0 and operation.resources.peak_memory_bytes > 1 << 20
