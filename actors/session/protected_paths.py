"""Names of the files that run commands or grant permissions without anybody invoking them."""

from corral.protocol.config.settings_paths import AGENT_SETTINGS_PATHS, contains_components

# Each is one or more consecutive path components, in lower case.
_PROTECTED_PATHS = (
    *AGENT_SETTINGS_PATHS,
    # corral
    *("corral.toml", ".config/corral", ".local/state/corral"),
    # Version control and hook managers
    *(".git", ".gitconfig", ".gitmodules", ".config/git", ".config/gh", ".hg", ".hgrc", ".jj"),
    *(".githooks", ".git-hooks", ".husky", ".huskyrc", ".config/husky", ".overcommit.yml"),
    *(".pre-commit-config.yaml", ".pre-commit-config.yml", "prek.toml"),
    *(".lefthook", ".lefthook-local", "lint-staged.config.js", "lint-staged.config.mjs"),
    *(f".lintstagedrc{suffix}" for suffix in ("", ".json", ".yaml", ".yml", ".js", ".mjs", ".cjs")),
    *(
        f"{prefix}lefthook{infix}.{extension}"
        for prefix in ("", ".")
        for infix in ("", "-local")
        for extension in ("yml", "yaml", "toml", "json", "jsonc")
    ),
    # Shell start-up and per-directory environments
    *(".profile", ".bashrc", ".bashrc.d", ".bash_profile", ".bash_login", ".bash_logout"),
    *(".bash_aliases", ".bash_completion", ".zshenv", ".zshrc", ".zprofile", ".zlogin"),
    *(".zlogout", ".oh-my-zsh", ".kshrc", ".cshrc", ".tcshrc", ".login", ".xprofile", ".xinitrc"),
    *(".config/fish", ".config/nushell", ".config/zsh", ".tmux.conf", ".config/tmux"),
    *(".envrc", ".envrc.local", ".direnv", ".direnvrc", ".config/direnv", ".local/share/direnv"),
    *("mise.toml", ".mise.toml", "mise.local.toml", ".mise.local.toml", ".mise", ".config/mise"),
    # Login, services and programs on PATH
    *(".ssh", ".pam_environment", ".config/environment.d", ".config/autostart"),
    *(".config/systemd", ".local/share/systemd", ".local/bin"),
    # Editors and tools that load a project's file
    *(".vscode", ".idea", ".zed", ".devcontainer", ".devcontainer.json", ".dir-locals.el"),
    *(".vimrc", ".vim", ".exrc", ".nvimrc", ".nvim.lua", ".config/nvim", ".emacs", ".emacs.d"),
    *(".config/code", ".config/zed", ".gdbinit", ".lldbinit", ".ripgreprc"),
    # Continuous integration
    *(".github/workflows", ".github/actions", ".gitea/workflows", ".forgejo/workflows"),
    *(".gitlab-ci.yml", ".gitlab/ci", ".circleci", ".buildkite", ".travis.yml", ".drone.yml"),
    *(".woodpecker", ".woodpecker.yml", ".woodpecker.yaml", ".cirrus.yml", ".ci", "jenkinsfile"),
    *("azure-pipelines.yml", "bitbucket-pipelines.yml", "appveyor.yml", ".appveyor.yml"),
    # Package managers
    *(".npmrc", ".yarnrc", ".yarnrc.yml", ".yarn/plugins", ".yarn/releases", ".pnpmfile.cjs"),
    *(".pnpmfile.mjs", "bunfig.toml", ".bunfig.toml", "node_modules/.bin", ".pypirc", "pip.conf"),
    *("uv.toml", ".condarc", ".venv/bin", "sitecustomize.py", "usercustomize.py", ".cargo"),
    *(".gemrc", ".bundle/config", ".mvn", ".m2/settings.xml", ".gradle", "nuget.config"),
    *("gradle-wrapper.properties", ".bazelrc"),
)
# Editor workspaces with tasks, and the files that Python executes when it starts.
_PROTECTED_SUFFIXES = (".code-workspace", ".pth")
_PARENT_NAMES = frozenset(name for path in _PROTECTED_PATHS for name in path.split("/")[:-1])


def has_protected_name(path: str) -> bool:
    """Whether `path` is, or is inside, a file or directory with a protected name."""
    return (
        contains_components(path, _PROTECTED_PATHS)
        or path.casefold().endswith(_PROTECTED_SUFFIXES)
        or path.rpartition("/")[2] == "HEAD"  # makes its directory a bare repository, with a config
    )


def is_protected_parent(name: str) -> bool:
    """Whether a directory called `name`, such as `.github`, has protected entries."""
    return name.casefold() in _PARENT_NAMES
