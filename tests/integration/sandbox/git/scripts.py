"""Shell scripts that stand in for an agent."""

COMMIT = "echo {0} >{0}.txt && git add {0}.txt && git commit -qm {0}"
USER_CONFIG = "[user]\nname = Tester\nemail = tester@example.org\n"


def run_script(client, script, sandbox=True, **options):
    return client.exec(["sh", "-ec", f"exec 2>&1; {script}"], sandbox=sandbox, **options)


def list_subjects(repo, branch):
    return repo.git("log", "--format=%s", f"{repo.first}..{branch}").split("\n")
