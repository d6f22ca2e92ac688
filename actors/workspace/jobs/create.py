"""Creating a worktree. `remove_worktree` reverts that from any point."""

import os

from corral.actors.workspace.jobs import branches, sandboxed
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import (
    DIRECTORY_MISSING,
    FAILED,
    PROJECT_NOT_FOUND,
    CreateResult,
    CreateWorktree,
    JobError,
    JobPaths,
    write_note,
    write_result,
)
from corral.protocol.storage.trust_files import MARKER_NAME
lazy from corral.actors.workspace.jobs import (
    copying,
    inherited_work,
    project,
    snapshot,
    staging,
    trust,
)

_RESET_HOOK_NAMES = ("post-index-change", "reference-transaction")  # `git reset` runs these


def make_reflog_marker(root: str) -> str:
    """The first line in the reflog of a branch that was made for this worktree."""
    return f"corral: created for workspace {os.path.basename(root)}"


def get_private_ref(root: str) -> str:
    return f"refs/corral/{os.path.basename(root)}"


class SourceRepository:
    """The repository that holds a directory."""

    def __init__(self, directory: str, repositories: str) -> None:
        self.git = Git(directory)
        self.was_sandboxed = sandboxed.was_writable(repositories, directory)
        if self.was_sandboxed:
            self.git = sandboxed.pin_repository(repositories, directory)
            sandboxed.export_commits(repositories, directory)
        exit_code, output, stderr = self.git.try_run(
            *("rev-parse", "--path-format=absolute", "--git-common-dir", "--git-dir"),
            *("--git-path", "hooks", "--is-inside-work-tree", "--show-prefix"),
            *("--verify", "-q", "HEAD^{commit}"),
        )
        lines = os.fsdecode(output).split("\n")[:-1]
        if not lines:
            message = f"Cannot make a worktree from {directory}: {stderr}. "
            raise JobError(PROJECT_NOT_FOUND, message + "Choose a git repository with --cwd.")
        self.head = None if exit_code else lines.pop()
        if len(lines) != 5 or any("\udc80" <= character <= "\udcff" for character in lines[0]):
            message = f"The path of the repository at {directory!r} has a line break in it, "
            raise JobError(FAILED, message + "or is not UTF-8. Rename it.")
        self.git_dir, self.own_git_dir, self.hooks_directory, is_inside_work_tree, prefix = lines
        self.prefix = prefix if is_inside_work_tree == "true" else ""
        top_directory = os.path.normpath(os.path.join(directory, "../" * self.prefix.count("/")))
        self.checkout = top_directory if is_inside_work_tree == "true" else None
        self.is_untrusted = os.path.exists(f"{self.own_git_dir}/{MARKER_NAME}")
        self.main_directory = self.git_dir.removesuffix("/.git")

    def has_sandboxed_hooks(self) -> bool:
        """Whether any hook is a file of the checkout, as with husky, that an agent could write."""
        if not (self.was_sandboxed and self.checkout and os.path.isdir(self.hooks_directory)):
            return False
        paths = (os.path.realpath(entry) for entry in os.scandir(self.hooks_directory))
        prefix = os.path.join(os.path.realpath(self.checkout), "")
        return any(
            path.startswith(prefix) and not path.startswith(f"{prefix}.git/") for path in paths
        )


def create_worktree(request: CreateWorktree, paths: JobPaths) -> None:
    creation = Creation(request, paths)
    creation.create_branch(creation.hooks)
    creation.add_worktree()
    creation.populate_worktree()
    creation.finish_worktree()


class Creation:
    """The steps that create a worktree. The constructor decides its commit, trust and settings."""

    def __init__(self, request: CreateWorktree, paths: JobPaths) -> None:
        self._request, self._repositories = request, paths.repositories
        repository, user_repository = _open_repositories(request, paths.repositories)
        self.repository, self.user_repository = repository, user_repository
        self._admin_dir = f"{repository.git_dir}/worktrees/{os.path.basename(request.root)}"
        self.git = repository.git.with_options(NO_HOOKS)
        self.start = start = _resolve_start(self.git, request)
        if (commit := start.commit or repository.head) is None:
            message = f"{request.source} has no commits yet on its current branch. "
            raise JobError(FAILED, message + "Make a first commit, or name one with --base.")
        self.commit = commit
        self._copied_checkout = (
            repository.checkout if request.copies_files and not start.commit else None
        )
        self._untrusted_commit = untrusted_commit = self._assess_trust(paths.archives)
        self._may_have_sandboxed_code = repository.was_sandboxed or (
            request.is_sandboxed and self.is_commit_unshared()
        )
        is_confined = request.is_sandboxed and self._may_have_sandboxed_code
        if is_confined:
            write_result(CreateResult(is_setup_sandboxed=True))
        self.settings = _apply_project_settings(
            user_repository.checkout, untrusted_commit, paths.repositories
        )
        # A relative core.hooksPath would name the branch's files, not the user's.
        self.hooks = f"core.hooksPath={user_repository.hooks_directory}"
        if untrusted_commit or is_confined or user_repository.has_sandboxed_hooks():
            self.hooks = NO_HOOKS
        self.worktree_git = Git(request.root, self.hooks)
        self.suits_spare = not (
            self.hooks == NO_HOOKS
            or self._may_have_sandboxed_code
            or user_repository.was_sandboxed
            or request.copies_files
            or request.pull_request
        )

    def _assess_trust(self, archives: str) -> str | None:
        """Return the commit that makes the worktree untrusted, if any."""
        repository, user_repository, commit = self.repository, self.user_repository, self.commit
        if self._request.is_trusted:
            write_result(CreateResult(trusted_commit=commit))
        elif self._request.pull_request:
            trust.register_pull_request(repository.git_dir, commit)
            return commit
        elif commit != user_repository.head or repository.is_untrusted:
            return _find_untrusted_commit(repository, user_repository, archives, commit)
        return None

    def is_commit_unshared(self) -> bool:
        """Whether neither the user's HEAD nor a remote has it, as with an agent's branch."""
        head, git = self.user_repository.head, self.user_repository.git
        excluded = filter(None, (head, "--remotes"))
        return self.commit != head and bool(
            git.run_text("rev-list", "-1", self.commit, "--not", *excluded, "--")
        )

    def create_branch(self, hooks: str) -> None:
        start, root = self.start, self._request.root
        if not start.exists:
            options = ("--create-reflog", "-m", make_reflog_marker(root))
            ref = f"refs/heads/{start.branch}"
            self.git.with_options(hooks).run("update-ref", *options, ref, self.commit, "")
            if start.remote_ref:
                branches.set_upstream(self.git, start.branch, start.remote_ref)
        if self._request.pull_request:
            self.git.run("update-ref", "-d", get_private_ref(root))

    def add_worktree(self) -> None:
        root = self._request.root
        self.git.run("worktree", "add", "--quiet", "--no-checkout", "--", root, self.start.branch)
        if self._untrusted_commit:
            trust.mark_worktree(self.repository.git_dir, root, self._untrusted_commit)
        if self._untrusted_commit or self._may_have_sandboxed_code:
            self.worktree_git = trust.disable_drivers(self.worktree_git)
        share_git_crypt_keys(self.user_repository, root)

    def populate_worktree(self) -> None:
        self.check_out_files()
        run_checkout_hook(self.worktree_git, self.commit)
        self.copy_files()

    def check_out_files(self) -> None:
        git, root = self.worktree_git, self._request.root
        if source := self._copied_checkout:
            snapshot.copy_checkout(source, self.repository.own_git_dir, root, self._admin_dir)
            git.try_run("update-index", "-q", "--refresh")  # each file has a new inode
        else:
            has_hooks = self.hooks != NO_HOOKS
            check_out_head(git, self.user_repository.hooks_directory if has_hooks else None)

    def copy_files(self) -> None:
        if self.user_repository.checkout and self.settings and self.settings.copy:
            copied_paths = copying.copy_files(
                self.settings.copy,
                self._copied_checkout or self.user_repository.checkout,
                self._request.root,
                self.repository.was_sandboxed or self.user_repository.was_sandboxed,
            )
            copying.record_copied_paths(self._admin_dir, copied_paths)

    def finish_worktree(self) -> None:
        request, repository, start, commit = self._request, self.repository, self.start, self.commit
        root, repositories = request.root, self._repositories
        cwd = os.path.normpath(os.path.join(root, repository.prefix))
        if os.path.realpath(cwd) != cwd:
            message = f"{repository.prefix} is a symbolic link in {start.branch}. "
            raise JobError(FAILED, message + "Choose another --cwd.")
        os.makedirs(cwd, exist_ok=True)  # git may track no file in it
        if request.inherited_base:
            is_restricted = request.is_sandboxed or self._may_have_sandboxed_code
            scratch = staging.ScratchWorktree(root, repository.git_dir, repositories, is_restricted)
            inherited_work.pin_start(scratch, self.user_repository.main_directory, commit)
        if request.is_sandboxed:
            sandboxed.create_private_repository(repositories, root, request.source)
        # A fork continues the work of its source, so it is not to be merged into that.
        origin = self.user_repository if self._copied_checkout else repository
        target, is_base_on_target = branches.choose_target(
            self.git, origin.own_git_dir, start, bool(request.base)
        )
        is_base_on_target = is_base_on_target and origin is repository
        if request.inherited_base:
            commit, target = request.inherited_base, request.inherited_target
            is_base_on_target = request.is_inherited_base_on_target
        write_result(
            CreateResult(cwd=cwd, base=commit, target=target, is_base_on_target=is_base_on_target)
        )
        if self.settings and self.suits_spare:
            write_result(CreateResult(spare_count=self.settings.spare_count))


def _open_repositories(
    request: CreateWorktree, repositories: str
) -> tuple[SourceRepository, SourceRepository]:
    """Return that of the source, and that whose settings and hooks apply."""
    source = request.source
    if request.copies_files and not os.path.isdir(source):
        message = f"Cannot copy the files of {source}, which is missing. If its worktree is "
        raise JobError(DIRECTORY_MISSING, message + "archived, run `corral workspace restore`.")
    repository = user_repository = SourceRepository(source, repositories)
    is_in_worktree = os.path.dirname(repository.checkout or "") == os.path.dirname(request.root)
    if repository.is_untrusted or is_in_worktree:
        # An agent's worktree is not the user's checkout, so its settings and hooks do not apply.
        user_repository = SourceRepository(repository.main_directory, repositories)
    project_directory = user_repository.checkout or user_repository.main_directory
    write_result(CreateResult(git_dir=repository.git_dir, project=project_directory))
    return repository, user_repository


def _resolve_start(git: Git, request: CreateWorktree) -> branches.StartPoint:
    branch, base, pull_request = request.branch, request.base, request.pull_request
    start = branches.StartPoint(branch, None)
    if request.is_branch_explicit:
        has_start_point = bool(base or pull_request or request.inherited_base)
        start = branches.resolve_branch(git, branch, has_start_point)
        write_result(CreateResult(branch=start.branch))
    if start.exists:
        require_unused_branch(git, start.branch, request.root)
    if pull_request:
        start.commit = branches.fetch_pull_request(git, pull_request, get_private_ref(request.root))
    return branches.resolve_base(git, branch, base) if base else start


def _find_untrusted_commit(
    repository: SourceRepository, user_repository: SourceRepository, archives: str, commit: str
) -> str | None:
    """A worktree made from inside an untrusted one is untrusted too, whatever its `commit`."""
    origin = trust.read_origin(repository.own_git_dir)
    if origin and not (
        user_repository.head
        and Git(user_repository.main_directory).is_ancestor(origin, user_repository.head)
    ):
        return origin
    trusted_commits = [user_repository.head] if user_repository.head else []
    return trust.find_untrusted_commit(repository.git_dir, archives, commit, trusted_commits)


def _apply_project_settings(
    checkout: str | None, untrusted_commit: str | None, repositories: str
) -> project.WorktreeSettings | None:
    """Read corral.toml if it applies, and report its scripts."""
    if not (checkout and os.path.lexists(f"{checkout}/corral.toml")):
        return None
    if untrusted_commit:
        write_note("corral.toml does not apply to a pull request's commits without --trust.")
        return None
    sandboxed.require_reviewed(repositories, f"{checkout}/corral.toml")
    settings = project.read_settings(f"{checkout}/corral.toml")
    write_result(CreateResult(setup=settings.setup, teardown=settings.teardown))
    return settings


def share_git_crypt_keys(user_repository: SourceRepository, root: str) -> None:
    """git-crypt reads its keys from each worktree's own git directory."""
    for directory in (
        f"{user_repository.own_git_dir}/git-crypt",
        f"{user_repository.git_dir}/git-crypt",
    ):
        if os.path.isdir(directory):
            admin_dir = f"{user_repository.git_dir}/worktrees/{os.path.basename(root)}"
            return os.symlink(directory, f"{admin_dir}/git-crypt")


def check_out_head(git: Git, hooks_directory: str | None = None) -> None:
    """Write the files of HEAD. `hooks_directory` is that of `git`, or None if it runs no hooks.

    Use all cores, unless the user has set `checkout.workers` or a hook would inherit the setting.
    """
    has_hooks = hooks_directory and any(
        os.path.exists(f"{hooks_directory}/{name}") for name in _RESET_HOOK_NAMES
    )
    if not has_hooks and git.try_text("config", "checkout.workers") is None:
        git = git.with_options("checkout.workers=0")
    git.run("reset", "--hard", "--quiet", "--no-recurse-submodules")


def run_checkout_hook(git: Git, commit: str, old_commit: str | None = None) -> bool:
    """Return False if it fails. `git worktree add` would run it too, but then fail itself."""
    hook = ("post-checkout", "--", old_commit or "0" * len(commit), commit, "1")
    exit_code, _, output = git.try_run("hook", "run", "--ignore-missing", *hook)
    if exit_code:
        write_note(f"The post-checkout hook exited with status {exit_code}. {output}".rstrip())
    return exit_code == 0


def require_unused_branch(git: Git, branch: str, worktree_root: str) -> None:
    """Fail if `branch` is checked out anywhere but in `worktree_root`."""
    checkout_path = ""
    for line in git.run_records("worktree", "list", "--porcelain", "-z"):
        if line.startswith("worktree "):
            checkout_path = line.removeprefix("worktree ")
        elif line == f"branch refs/heads/{branch}" and checkout_path != worktree_root:
            parent_directory, name = os.path.split(checkout_path)
            advice = "Switch that to another branch, and repeat the request."
            if parent_directory == os.path.dirname(worktree_root):
                advice = f"Work there with `--workspace {name}`, or archive that workspace first."
            raise JobError(
                FAILED,
                f"The branch {branch!r} is checked out in {checkout_path}, and git allows it in "
                f"one worktree only. {advice}",
            )
