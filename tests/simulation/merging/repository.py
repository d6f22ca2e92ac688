"""A model of a git repository with one target branch. A commit's content is a set of changes."""

from dataclasses import dataclass, field

TARGET = "main"
# Two "conflicting" changes conflict, a "broken" one fails every check, and two "incompatible" ones
# pass alone and fail together. A "blocked" one would overwrite a file in the target's checkout.
CHANGE_KINDS = ("good", "conflicting", "incompatible", "broken", "blocked")
KIND_WEIGHTS = ((1, 0, 0, 0, 0), (8, 3, 3, 1, 1), (2, 4, 0, 1, 0), (2, 0, 3, 1, 0))  # one per seed


@dataclass(frozen=True)
class Change:
    name: str
    kind: str = field(compare=False)


@dataclass(frozen=True)
class Commit:
    id: str
    parent: Commit | None
    changes: tuple[Change, ...]
    boot: str  # an unsynced commit is lost in a reboot
    source_head: str | None = None  # of the changeset that it is a rebase of

    def list_history(self):
        return [self, *self.parent.list_history()] if self.parent else [self]

    def list_content(self):
        return [change for commit in self.list_history() for change in commit.changes]

    def passes_check(self):
        kinds = [change.kind for change in self.list_content()]
        return "broken" not in kinds and kinds.count("incompatible") < 2


@dataclass
class WorkingFiles:
    base: Commit
    changes: tuple[Change, ...] = ()
    has_markers: bool = False
    is_handed_back: bool = False  # and no turn has edited it since


class Repository:
    def __init__(self, simulation):
        self._simulation = simulation
        self._kind_weights = simulation.rng.choice(KIND_WEIGHTS)
        self.commits = {}  # by id
        self.tip = self.create_commit(None, ())
        self.files_by_root = {}
        self.prepared_commit = None  # what the queue's worktree holds, until a check modifies it

    def create_commit(self, parent, changes, source_head=None):
        commit_id, boot = f"{len(self.commits):040x}", self._simulation.cluster.boot
        self.commits[commit_id] = Commit(commit_id, parent, tuple(changes), boot, source_head)
        return self.commits[commit_id]

    def create_change(self, name):
        return Change(name, *self._simulation.rng.choices(CHANGE_KINDS, self._kind_weights))

    def add_foreign_commit(self):
        self.tip = self.create_commit(self.tip, [Change(f"foreign-{len(self.commits)}", "good")])

    def is_merged(self, commit):
        return any(ancestor is commit for ancestor in self.tip.list_history())

    def list_unmerged_commits(self, commit):
        return [ancestor for ancestor in commit.list_history() if not self.is_merged(ancestor)]


def list_new_changes(changes, onto):
    content = onto.list_content()
    return tuple(change for change in changes if change not in content)


def has_conflict(head, onto):
    """Whether `head` and `onto` each have a "conflicting" change that the other lacks."""
    sides = list_new_changes(head.changes, onto), list_new_changes(onto.list_content(), head)
    return all(any(change.kind == "conflicting" for change in side) for side in sides)
