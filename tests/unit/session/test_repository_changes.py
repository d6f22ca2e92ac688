"""What counts as a change for --require-changes, with real git."""

import subprocess

import pytest

from corral.actors.session.checks.changes import WorkingTree

SETUP = """
git init -q; git config user.name Test; git config user.email test@example.com
mkdir src; echo one > src/tracked; echo one > dirty; echo '*.log' > .gitignore
git init -q nested; echo one > nested/file
git add src dirty .gitignore; git commit -qm first
echo two > dirty; echo one > untracked; ln -s missing link
"""
CHANGES = [
    "echo two > src/tracked",
    "echo six > dirty",
    "git checkout dirty",
    "echo two > untracked",
    "touch \"$(printf 'new\\n\\377')\"",
    "rm untracked",
    "rm -r src",
    "git mv src/tracked src/moved",
    "chmod +x src/tracked",
    "ln -sfn other link",
    "rm src/tracked; mkfifo src/tracked",
    "git commit -qam second",
    "echo two > nested/file",
    "git update-index --assume-unchanged src/tracked; echo two > src/tracked",
    "cp -p src/tracked old.log; echo two > src/tracked; touch -r old.log src/tracked",
]
NON_CHANGES = [
    "touch src/tracked dirty untracked",
    "echo output > test.log; mkdir empty",
    "echo two > src/tracked; git checkout src/tracked",
    "git add untracked dirty",
    "git commit -q --allow-empty -m nothing",
    "git commit -qam second; git reset -q HEAD~",
    "mkdir state; echo event > state/log",
]


def run_shell(directory, script):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True)


def has_changes(repository, baseline_path):
    return repository.compare_with_baseline(baseline_path, repository.compute_digests())


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    run_shell(tmp_path / "root", SETUP)
    return tmp_path / "root"


@pytest.fixture
def baseline_path(tmp_path):
    return tmp_path / "baseline-1"


@pytest.mark.parametrize("script", CHANGES + NON_CHANGES)
def test_comparison_with_a_dirty_start(root, baseline_path, script):
    repository = WorkingTree(str(root / "src"), [str(root / "state"), str(root.parent)])
    repository.record_baseline(baseline_path)
    run_shell(root, script)
    assert has_changes(repository, baseline_path) == (script in CHANGES)


@pytest.mark.parametrize(
    ("second_turn", "expected"),
    [
        ("true", True),
        ("git checkout src/tracked", False),
        ("git checkout src/tracked; rm report; echo again > untracked", False),
    ],
)
def test_changes_of_verify_are_ignored(root, baseline_path, second_turn, expected):
    repository = WorkingTree(str(root), [])
    repository.record_baseline(baseline_path)
    run_shell(root, "echo two > src/tracked")
    assert has_changes(repository, baseline_path)
    run_shell(root, "echo formatted > src/tracked; touch report; echo coverage > untracked")
    repository.record_baseline(baseline_path)
    run_shell(root, second_turn)
    assert has_changes(repository, baseline_path) == expected


@pytest.mark.parametrize(("mode", "expected"), [("a", False), ("r", True)])
def test_file_that_was_open_for_writing_is_ignored(root, baseline_path, mode, expected):
    repository = WorkingTree(str(root), [])
    with (root / "untracked").open(mode):
        repository.record_baseline(baseline_path)
    run_shell(root, "echo progress >> untracked")
    assert has_changes(repository, baseline_path) == expected


def test_changes_before_an_outage_still_count(root, baseline_path):
    repository = WorkingTree(str(root), [])
    repository.record_baseline(baseline_path)
    run_shell(root, "touch made")
    repository.record_baseline(baseline_path)
    assert has_changes(repository, baseline_path)


def test_no_configured_program_runs_and_git_directory_is_not_written(root, baseline_path):
    marker = root.parent / "ran"
    for key in ("filter.all.clean", "filter.all.process", "core.fsmonitor"):
        run_shell(root, f"git config {key} 'touch {marker}'")
    run_shell(root, "echo '* filter=all' > .gitattributes; touch src/tracked")
    expected_times = {path: path.stat().st_mtime_ns for path in root.glob(".git/**/*")}
    repository = WorkingTree(str(root), [])
    repository.record_baseline(baseline_path)
    assert not has_changes(repository, baseline_path)
    assert not marker.exists()
    assert {path: path.stat().st_mtime_ns for path in root.glob(".git/**/*")} == expected_times
