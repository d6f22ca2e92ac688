"""Records of a report in which one text fills every field that a user or an agent controls."""

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import (
    Agent,
    Changes,
    Operation,
    PendingPermission,
    PermissionDetails,
    TaskReport,
)
from corral.report.building import build_report
from corral.report.limits import MAX_DIFF_LINES
from corral.report.model import Attempt, FileDiff
from corral.report.patches import parse_patch
from corral.report.records import ReportRecords, TaskRecord
from corral.report.rendering import render_report

START_TIME = 1_800_000_000


def make_patch(path, lines):
    header = f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -0,0 +1 @@\n"
    return header + "".join(f"+{line}\n" for line in lines)


def make_record(index, text, *, merge_state="unmerged", **operation_fields):
    defaults = {"result": "succeeded", "started_at": START_TIME, "ended_at": START_TIME + 60}
    operation = Operation(
        key=text,
        agent_id="a",
        workspace_id="w",
        branch=text,
        provider=text,
        host=text,
        text=text,
        delivered=True,
        denied=(text,),
        notes=(f"note {text}",),
        **defaults | operation_fields,
    )
    diff = parse_patch(make_patch("a.py", text.split("\n")), MAX_DIFF_LINES)
    diff.files.append(FileDiff(path=text))
    question = PendingPermission("1", text, PermissionDetails(command=text))
    turn = Attempt(key=text, state="failed", started_at=START_TIME, message=text, check_output=text)
    return TaskRecord(
        task=TaskReport(
            id=text, index=index, stage="ended", operation=operation, after=(text,), verify=text
        ),
        prompt=text,
        prompt_hash=hash(text),
        agent=Agent(id="a", provider=text, cwd="/", questions=(question,)),
        model=text,
        attempts=[turn],
        blocked_hosts=[text],
        owns_worktree=True,
        changes=Changes(merge_state, text, 1, 1, 0),
        diff=diff,
    )


def build_sample_report(tasks, key="key"):
    records = ReportRecords(
        key=key, operation=Operation(key=key), batch=None, tasks=tasks, spent_usd=1.5, notes=[]
    )
    return build_report(records, START_TIME + 120)


def render_sample(text, format):
    tasks = [
        make_record(0, text),
        make_record(1, text, result="failed", error=ErrorInfo("verify_failed", text)),
        make_record(2, text, outcome="pending", result=None, ended_at=None),
        make_record(3, text, merge_state="conflicting"),
    ]
    return render_report(build_sample_report(tasks, text), format)
