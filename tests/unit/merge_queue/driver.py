"""Steps a MergeQueue against models of its journal, its fences and git.

A commit is the names of its changesets, joined by "+". The target begins as "base".
"""

from collections import deque

import msgspec
from msgspec.structs import replace

from corral.actors.merge_queue.machine import MergeQueue
from corral.actors.workspace.jobs import interface
from corral.actors.workspace.messages import JobFinished, RunJob, ScriptSpec
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages import keepers
from corral.protocol.messages.base import Send, StopActor
from corral.protocol.messages.instructions import (
    Abort,
    ExecuteTask,
    Finished,
    MergeChangeset,
    RequestSwap,
    SwapDecided,
)
from corral.protocol.messages.merges import (
    LoadMergeQueue,
    MergeQueueLoaded,
    MergeQueueSaved,
    SaveMergeQueue,
)
from corral.protocol.storage.records import Changeset, GracePeriods

ERROR = ErrorInfo(ErrorCode.WORKSPACE_FAILED, "It failed.")


def make_job_finished(process, result=None, **fields):
    outputs = {}
    for key, text in result.encode() if result else ():
        outputs.setdefault(key, []).append(text)
    return JobFinished(process, outputs=outputs, **fields)


class Driver:
    def __init__(self, is_failing=lambda command, names: "bad" in names):
        self.is_failing = is_failing
        self.target, self.worktree = "base", None
        self.conflicts = {}  # by name: the name with which it conflicts
        self.blocked_names, self.refusing_names = set(), set()
        self.setup = self.teardown = ""
        self.boot, self.now, self.record = "boot", 1.0, None
        self.instructions, self.reports = {}, {}  # by name, which is also the key
        self.settled_keys = ()
        self.results = {}  # by process: what its keeper has stored
        self.messages, self.checks, self.swaps = [], [], []
        self.events = deque()
        self.machine = MergeQueue("q", self.boot)

    def submit(self, *names, check="test", sandbox=None, distrust=None, **fields):
        for name in names:
            changeset = Changeset(name, "/repo/.git", "/repo", "main", "base", name)
            changeset = replace(changeset, sandbox=sandbox, distrust=distrust)
            task = MergeChangeset(changeset, f"caller-{name}", name, check, **fields)
            number = len(self.instructions) + 1
            self.instructions[name] = ExecuteTask(name, number, task, GracePeriods())
            self.events.append(self.instructions[name])

    def abort(self, name):
        self.refusing_names.add(name)
        self.events.appendleft(Abort(self.instructions[name], "cancel"))

    def crash(self, reboots=False):
        """Fences resend their instructions, and only keepers with a stored result are found."""
        if reboots:
            self.boot += "+"
            self.results.clear()
        self.machine = MergeQueue("q", self.boot)
        self.events = deque(map(keepers.TreeFound, self.results))
        for name, instruction in self.instructions.items():
            if name not in self.reports:
                is_aborted = name in self.refusing_names
                self.events.append(Abort(instruction, "cancel") if is_aborted else instruction)

    def run(self):
        while self.events:
            self.step()
        assert not self.results, "a keeper's files were not discarded"
        return {name: report.completion.result for name, report in self.reports.items()}

    def run_until(self, stage):
        """Stop once the job of `stage` has run, or its fences were asked, before the response."""
        response_type = SwapDecided if stage == "grant" else JobFinished
        while not (
            self.machine.record.stage == stage and isinstance(self.events[0], response_type)
        ):
            self.step()

    def replace_result(self, **fields):
        process = self.events.popleft().process
        self.results[process] = JobFinished(process, **fields)
        self.events.appendleft(self.results[process])

    def step(self):
        self.now += 1
        effects = self.machine.step(self.events.popleft(), self.now)
        # As replay does, so that no state can be outside the fields.
        self.machine = msgspec.json.decode(msgspec.json.encode(self.machine), type=MergeQueue)
        if effects[-1:] == [StopActor()]:
            self.machine = MergeQueue("q", self.boot)
        for effect in effects:
            if isinstance(effect, Send):
                self.messages.append(effect.message)
                if response := self.make_response(effect.to.partition("/")[2], effect.message):
                    self.events.append(response)

    def list_sent(self, message_type):
        return [message for message in self.messages if isinstance(message, message_type)]

    def list_jobs(self):
        return [job.work.name.rpartition(".")[2] for job in self.list_sent(RunJob)]

    def make_response(self, key, message):
        match message:
            case LoadMergeQueue(_, requested_at):
                return MergeQueueLoaded(requested_at, self.record)
            case SaveMergeQueue(record):
                self.record = record
                return MergeQueueSaved(record.revision, self.settled_keys)
            case RequestSwap(number=number, commit=commit):
                return SwapDecided(key, number, commit, key not in self.refusing_names)
            case Finished():
                assert self.reports.setdefault(key, message) == message
            case keepers.Spawn(process):
                return keepers.Spawned(process, keepers.Keeper(100, 1, self.boot, "subreaper"))
            case keepers.Discard(process):
                self.results.pop(process, None)
            case keepers.Terminate(process) if process not in self.results:
                return JobFinished(process, has_started=False, is_complete=False, error=ERROR)
            case RunJob(process, adopt=None):
                assert self.record.job.process == process, "a job was started before its save"
                self.results[process] = self.run_job(process, message.work)
                return self.results[process]
            case RunJob(process):
                return self.results.get(process) or JobFinished(process, False, False, ERROR)

    def run_job(self, process, work):
        if isinstance(work, ScriptSpec):
            if work.name == "check":
                self.checks.append((work.text, self.worktree))
            if self.is_failing(work.text, self.worktree.split("+")):
                error = ErrorInfo(ErrorCode.VERIFY_FAILED, "It exited with status 1.")
                feedback = "Fix it." if work.name == "check" else None
                return JobFinished(process, error=error, feedback=feedback)
            return JobFinished(process)
        (request_type,) = (cls for cls in interface.JobRequest.__args__ if work.name == cls.NAME)
        match request := request_type.decode_options(work.options):
            case interface.StackChangesets():
                result = self.stack_changesets(request.heads)
            case interface.PrepareCheck():
                self.worktree = request.commit
                result = interface.PrepareResult(
                    root="/check", setup=self.setup, teardown=self.teardown
                )
            case interface.SwapTarget():
                result = self.swap_target(request)
            case _:
                self.worktree = result = None
        return make_job_finished(process, result)

    def stack_changesets(self, heads):
        names, commits, codes = self.target.split("+"), [], []
        for head in heads:
            is_conflict = self.conflicts.get(head) in names
            is_stacked = not is_conflict and head not in names
            names += [head] * is_stacked
            commits.append("+".join(names) if is_stacked else "")
            codes.append("merge_conflict" if is_conflict else "")
        return interface.StackResult(
            tip=self.target,
            commits=tuple(commits),
            failure_codes=tuple(codes),
            failure_messages=tuple(codes),
        )

    def swap_target(self, request):
        commit = request.commits[-1]
        if request.is_recovery or request.tip != self.target:
            return interface.SwapResult(is_swapped=f"{self.target}+".startswith(f"{commit}+"))
        names = [commit.rpartition("+")[2] for commit in request.commits]
        if indexes := [index for index, name in enumerate(names) if name in self.blocked_names]:
            messages = tuple(f"{names[index]} is blocked." for index in indexes)
            return interface.SwapResult(blocked_indexes=tuple(indexes), blocked_messages=messages)
        self.target = commit
        self.swaps.append(commit)
        return interface.SwapResult(is_swapped=True)
