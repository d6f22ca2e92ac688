from markdown_it import MarkdownIt

from corral.protocol.api.results import Event
from corral.report import limits
from corral.report.patches import parse_patch
from corral.report.records import TaskRecord, TurnReader
from corral.report.rendering import render_report
from tests.support.report_samples import build_sample_report, make_patch, make_record


def test_lines_are_numbered_and_headers_are_not_counted():
    patch = (
        'diff --git "a/\\303\\251 b/x\\n" "b/\\303\\251 b/x\\n"\n--- a/x\n+++ b/x\n'
        "@@ -7,2 +9,2 @@ def f():\n kept\n--- old\n+++ new\n\\ No newline at end of file\n"
        "diff --git a/a b.png b/a b.png\nnew file mode 100644\nGIT binary patch\nliteral 1\n+x\n"
    )
    text_file, binary_file = parse_patch(patch, 100).files
    assert text_file.path == "é b/x\n"
    assert [line.number for line in text_file.lines] == [None, 9, 8, 10, None]
    assert (text_file.added_line_count, text_file.deleted_line_count) == (1, 1)
    assert (binary_file.path, binary_file.remarks) == ("a b.png", ["new", "binary"])
    assert binary_file.lines == []


def test_large_diff_is_folded_and_cut_without_displacing_small_file():
    record = make_record(0, "task")
    patch = make_patch("a.lock", ["x" * 600, *range(5000)]) + make_patch("z.py", ["import os"])
    record.diff = parse_patch(patch, limits.MAX_DIFF_LINES)
    assert (record.diff.shown_line_count, record.diff.added_line_count) == (2000, 5002)
    for format in ("html", "markdown"):
        page = render_report(build_sample_report([record]), format)
        assert "Cut: 3,004 more lines." in page and "[Cut: 100 more characters.]" in page
        assert "import" in page and "corral workspace diff w" in page
        assert " open>" not in page


def test_markdown_fits_job_summary_and_ends_outside_any_block():
    tasks = [make_record(index, "é" * 5000) for index in range(60)]
    page = render_report(build_sample_report(tasks), "markdown")
    assert 900_000 < len(page.encode()) <= 1 << 20
    assert page.count("<details") == page.count("</details>")
    assert MarkdownIt("gfm-like").parse(page)[-2].content.startswith("**The rest is cut**")


def test_log_keeps_one_entry_for_an_outage_and_the_end_of_a_check():
    record = TaskRecord(task=make_record(0, "task").task)
    reader = TurnReader(record, "k", limits.TaskLimits.for_task_count(1))
    outage_turn = [
        {"type": "turn_started", "key": "k"},
        {"type": "turn_ended", "key": "k", "kind": "outage"},
    ]
    for fields in (
        {"type": "turn_started", "key": "other"},
        {"type": "log", "kind": "sandbox", "text": "of another key\n"},
        *outage_turn * 30,
        {"type": "turn_started", "key": "k"},
        *[{"type": "log", "kind": "sandbox", "text": "blocked\n"}] * 2,
        *({"type": "log", "kind": "verify", "text": character * 3000} for character in "abc"),
        {"type": "turn_ended", "key": "k", "status": "failed"},
    ):
        reader.add_event(Event(seq=1, agent_id="a", time=1, **fields))
    assert [attempt.state for attempt in record.attempts] == ["outage", "failed"]
    assert record.attempts[1].check_output == f"[Cut] {'b' * 1000}{'c' * 3000}"
    assert record.blocked_hosts == ["blocked"]
