"""Clients that run tasks in worktrees and merge them, singly and under a shared parent key."""

from msgspec.structs import replace

from corral.protocol.api.requests import Cancel, Merge, RemoveWorkspace, Run, SendPrompt, Worktree
from tests.simulation.clients import SimulatedClients
from tests.simulation.merging.repository import TARGET

GROUP_KEYS = ("group-1", "group-2")


class MergeClients(SimulatedClients):
    def __init__(self, simulation):
        super().__init__(simulation)
        self.uses_worktrees = self.uses_controls = self.uses_checks = True
        self.uses_one_agent, self.max_running = False, self.rng.choice([2, 8, 8])
        self.finished_workspaces = []  # whose task has succeeded, and that await a merge

    def send_random_request(self):
        choices = {self._build_run: 4, self._build_cancel: 3}
        choices |= {self._build_repeat: 2} if self.work else {}
        choices |= {self._build_send: 2, self._build_control: 1} if self.agents else {}
        if self.workspaces:
            choices |= {
                self._build_merge: 2,
                self._build_workspace_control: 1,
                self._build_removal: 1,
            }
        [build_request] = self.rng.choices(list(choices), list(choices.values()))
        self.send_request(build_request(f"k{len(self.calls)}"))

    def send_batch(self):
        """Start tasks that will probably succeed, so that their merges meet in the queue."""
        for _ in range(self.rng.randint(2, 7)):
            key = f"k{len(self.calls)}"
            verify = self.rng.choice([None, f"0 {key}"])
            location = {"provider": "sim", "cwd": "/", "permissions": "allow"}
            self.send_request(
                Run(key, f"quick {key}", worktree=Worktree(), verify=verify, **location)
            )

    def send_follow_up_request(self):
        """Aim at work that is under way: merge, delete or repeat it, or add a turn."""
        builders = [self._build_repeat]
        builders += [self._build_merge, self._build_removal] * bool(self.workspaces)
        builders += [self._build_send] * bool(self.agents)
        if self.simulation.faults and self.work:
            self.send_request(self.rng.choice(builders)(f"k{len(self.calls)}"))

    def merge_finished_workspaces(self):
        """Send what one `corral merge` sends."""
        parent, verify = self.rng.choice(GROUP_KEYS), self.rng.choice([None, "common"])
        while self.finished_workspaces and self.simulation.faults:
            request = self._build_merge(f"k{len(self.calls)}", self.finished_workspaces.pop())
            self.send_request(replace(request, parent=parent, verify=verify))

    def cancel_merge(self, key):
        parent = self.find_request(key).parent
        key = parent if parent and self.rng.random() < 0.2 else key
        self.send_request(Cancel(key, force=self.rng.random() < 0.3, wait=self.rng.random() < 0.7))

    def find_request(self, key):
        return next(request for request in self.work if request.key == key)

    def get_behavior(self, tag):
        return super().get_behavior(tag) if tag in self.prompt_requests else "quick"

    def handle_reply(self, reply):
        super().handle_reply(reply)
        call = self.calls.get(reply.id)
        has_succeeded = call and call.operation and call.operation.result == "succeeded"
        if has_succeeded and isinstance(call.request, Run) and not call.request.merge_into:
            self.finished_workspaces.append(call.operation.workspace_id)

    def _choose_options(self):
        options = super()._choose_options()
        timeout = self.rng.choice([None] * 7 + [self.rng.uniform(0, 5)])
        limits = replace(options["limits"], timeout=timeout)
        return {
            "limits": limits,
            "parent": self.rng.choice([None, *GROUP_KEYS]),
            "wait": self.rng.random() < 0.9,
        }

    def _build_prompt(self, key):
        return f"quick {key}" if self.rng.random() < 0.7 else super()._build_prompt(key)

    def _choose_location(self):
        location = {"worktree": Worktree()}
        if self.workspaces and self.rng.random() < 0.1:
            location = {"workspace": self.rng.choice(self.workspaces)}
        return {"provider": "sim", "cwd": "/", "permissions": "allow", **location}

    def _add_merge_options(self, request):
        match self.rng.choice(["merge", "merge", "commit", None, None, None]):
            case "merge":
                return replace(request, merge_into=TARGET, attempts=self.rng.choice([None, 2, 3]))
            case "commit":
                return replace(request, commit=True)
        return request

    def _build_run(self, key):
        return self._add_merge_options(replace(super()._build_run(key), archive=False))

    def _build_send(self, key):
        options = self._choose_options() | self._choose_checks(key)
        request = SendPrompt(key, self.rng.choice(self.agents), self._build_prompt(key), **options)
        return self._add_merge_options(request)

    def _build_removal(self, key):
        workspace, force = self.rng.choice(self.workspaces), self.rng.random() < 0.4
        return RemoveWorkspace(key, workspace, force=force, **self._choose_options())

    def _build_merge(self, key, workspace=None):
        return Merge(
            key,
            workspace or self.rng.choice(self.workspaces),
            verify=self.rng.choice([None, "common"]),
            attempts=self.rng.choice([None, 2, 3]),
            **self._choose_options(),
        )
