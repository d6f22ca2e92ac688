"""How rules and policies decide, given the facts of a request."""

import pytest
from msgspec import convert
from msgspec.structs import replace

from corral.actors.session.messages import ParsedCommand, PermissionFacts
from corral.actors.session.permissions import (
    MAX_COMMAND_CHARS,
    decide_permission,
    extract_command,
    get_command_line,
)
from corral.actors.session.shell.__main__ import analyze_command
from corral.actors.session.state import Tool
from corral.protocol.config.file import Rule

ASK_PUSH = Rule("ask", command="git push*")
RULES = (
    Rule("allow", command="git status*"),
    Rule("allow", tool="edit", path="docs/*"),
    ASK_PUSH,
    Rule("deny", command="rm *"),
    Rule("deny", path="*.env"),
    Rule("deny", tool="Web*"),
)


def make_command(command, **fields):
    return Tool(kind="execute", command=extract_command({"command": command}), **fields)


def make_edit(*paths, **fields):
    return Tool(kind="edit", paths=paths, **fields)


def get_decision(policy, tool, *rules, protected_paths=()):
    facts = PermissionFacts(1, "/w", tool.paths, rules, False, tool.cwd, None, protected_paths)
    if command_line := get_command_line(tool):
        parsed_command = convert(analyze_command(command_line, tool.variables), ParsedCommand)
        facts = replace(facts, parsed_command=parsed_command)
    return decide_permission(policy, tool, facts)


@pytest.mark.parametrize(
    ("policy", "tool", "expected"),
    [
        ("ask", make_command("git status -s"), "allow"),
        ("ask", make_command(["bash", "-lc", "git status -s"]), "allow"),
        ("allow", make_command("make && rm -r build"), "deny"),
        ("allow", make_command("git push --force"), "ask"),
        ("deny", make_command("git status"), "deny"),
        ("allow", make_command("$program -r build"), "deny"),
        ("edits", make_command("$program -r build"), "ask"),
        ("allow", make_command("ls " + "x" * MAX_COMMAND_CHARS), "deny"),
        ("allow", Tool(kind="execute"), "deny"),
        ("ask", Tool("git status " + "x" * 1989, "execute"), "ask"),
        ("ask", make_edit("/w/docs/a/b.md"), "allow"),
        ("ask", make_edit("/w/docs/a.md", "/w/setup.py"), "ask"),
        ("ask", make_edit("/elsewhere/docs/a.md"), "ask"),
        ("ask", make_edit("/w/docs/.env"), "deny"),
        ("allow", Tool(kind="fetch", name="WebFetch"), "deny"),
        ("edits", make_edit("/w/setup.py"), "allow"),
        ("edits", make_edit("/w2/setup.py"), "ask"),
        ("edits", make_edit(), "ask"),
        ("edits", make_command("make"), "ask"),
        ("edits", make_edit("/w/setup.py", forced=True), "ask"),
        ("edits", make_edit("/w/docs/a.md", forced=True), "ask"),
        ("allow", make_edit("/w/setup.py", forced=True), "allow"),
        ("edits", make_edit("/w/setup.py", leaves_sandbox=True), "ask"),
        ("ask", make_command("git status", cwd="/w/src"), "allow"),
        ("ask", make_command("git status", cwd="/elsewhere"), "ask"),
        ("ask", make_command("git status", variables=(("PATH", "/w"),)), "ask"),
        ("ask", make_command("git status", variables=(("PAGER", "cat"),)), "allow"),
        ("allow", make_command("git log", variables=(("GIT_PAGER", "git push"),)), "ask"),
        ("allow", make_command("ls", cwd="/w/.env"), "deny"),
    ],
)
def test_strictest_rule_decides_and_then_the_policy(policy, tool, expected):
    assert get_decision(policy, tool, *RULES) == expected


@pytest.mark.parametrize(
    ("policy", "rule", "expected"),
    [
        ("allow", Rule("allow", tool="*"), "deny"),
        ("allow", Rule("allow", command="make"), "deny"),
        ("ask", Rule("allow", tool="sand*"), "ask"),
        ("ask", Rule("allow", tool="execute"), "ask"),
        ("ask", Rule("allow", tool="sandbox", command="make*"), "allow"),
        ("allow", Rule("allow", tool="sandbox"), "allow"),
        ("allow", Rule("allow", tool="sandbox", command="pytest*"), "deny"),
        ("allow", Rule("ask", tool="sandbox"), "ask"),
        ("ask", Rule("deny", tool="execute"), "deny"),
        ("deny", Rule("allow", tool="sandbox"), "deny"),
    ],
)
def test_only_exact_tool_kind_allows_leaving_the_sandbox(policy, rule, expected):
    assert get_decision(policy, make_command("make", leaves_sandbox=True), rule) == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (Rule("allow", tool="edit"), "ask"),
        (Rule("allow", path="*"), "ask"),
        (Rule("allow", path=".github/workflows/*"), "allow"),
    ],
)
def test_allow_rule_must_name_a_protected_path(rule, expected):
    tool = make_edit("/w/.github/workflows/ci.yml")
    assert get_decision("edits", tool, rule, protected_paths=tool.paths) == expected


def test_path_rule_does_not_allow_a_command():
    tool = make_command("make", paths=("/w/docs/a.md",))
    assert get_decision("ask", tool, Rule("allow", path="docs/*")) == "ask"


PUSH_SPELLINGS = [
    "GIT_TRACE=0 git push",
    "A=$b env -i -u X B=1 git push",
    "env =1 a/b=2 git push",
    "env -S 'git push'",
    "command -p git push",
    "sudo -Eu root -- git push",
    "sudo --user root A=1 git push",
    "time -p nice -n 5 timeout -s KILL 10 git push",
    "time { git push; }",
    "echo origin | xargs -n1 git push",
    "bash -euo pipefail -c 'cd x && git push'",
    "bash <<'E'\ngit push\nE",
    "sh <<< 'git push'",
    "eval git 'push'",
    "trap 'git push' EXIT",
    "'git'  \"pu\"s\\h",
    "gi\\\nt \\\n push",
    "/usr/bin/git\tpush",
    '"$HOME/bin/git" push',
    "git -C 'a b' -c k=v --no-pager --git-dir .git push",
    "git -c core.pager='git push' log",
    "git rebase -x 'git push' main",
    "(cd x; git push) &",
    'echo "$(git push)"',
    "echo `git push`",
    "cat <(git push)",
    "for i in 1; do git push; done",
    "f() { git push; }; f",
    "cat <<E\n$(git push)\nE",
    "cat <<E && git push\nx\nE",
    ">log git 2>&1 push",
    "ls | git >log push",
    "find . -exec git push \\;",
    "uv run --with x git push",
    "$HOME/bin/git push",
    "ssh-agent bash -c 'ssh-add key; git push'",
    "direnv exec . git push",
    "mise exec node@26 -- git push",
    "nix develop -c git push",
    "dotenv -e .env -- git push",
    "cat <<'E' 2>&1 | git push\nx\nE",
    "sh <<'E' 2>&1 | tail\ngit push\nE",
]
UNRESOLVED_COMMANDS = [
    "$git push",
    "git $subcommand",
    "${x}=1",
    "find . $action",
    "git -C $directory status",
    "git pu*",
    "{git,push}",
    "$'\\x67it' push",
    "echo push | xargs git",
    "xargs -I % sh -c %",
    "echo git push | sh",
    'sh -c "$script"',
    'eval "$(cat script)"',
    ". <(echo git push)",
    "echo git push | sh /dev/stdin",
    "echo git push | . /proc/self/fd/0",
    '"$directory/$program" push',
    '"$HOME/bin/git" $subcommand',
    "git -c alias.p=push p",
    "git config alias.p push; git p",
    "echo ${x:-`git push`}",
    "cat <<E\n`git push`\nE",
    "[ a = b || git push ]",
    "x='a[$(git push)]'; echo $((x))",
    "echo 'unterminated",
    "ls \0",
    "$(" * 2000 + ")" * 2000,
]


@pytest.mark.parametrize("command", PUSH_SPELLINGS)
def test_deny_rule_matches_through_shell_syntax(command):
    assert get_decision("ask", make_command(command), Rule("deny", command="git push*")) == "deny"


@pytest.mark.parametrize("command", UNRESOLVED_COMMANDS, ids=lambda command: repr(command[:40]))
def test_unresolved_command_does_not_pass_an_ask_rule(command):
    assert get_decision("allow", make_command(command), ASK_PUSH) == "ask"


@pytest.mark.parametrize(
    "command",
    [
        "echo 'a; git push' # git push",
        "git log --grep push $range",
        'git -C "$directory" status',
        "git commit -m \"$(cat <<'E'\nDon't `git push` (yet)\nE\n)\"",
        "cat >notes <<E\n  git push to $HOME and ${USER}\nE\nls",
        'for f in *.py; do\n  [ -f "$f" ] && wc -l "${f%.py}.txt"\ndone | sort',
        'if [[ -n $x && $y =~ ^a.*$ ]]; then echo "$((x + 1))"; else exit 1; fi',
        'case "$1" in a|b*) ls;; *) pwd;; esac',
        "source .venv/bin/activate && PYTHONPATH=$PWD timeout 60 pytest tests/*.py 2>&1 | tail -5",
        "find . -name '*.py' -print0 | xargs -0 grep -l 'a$' \\\n  --color",
        "python3 - <<'E'\nprint(f'{x[0]}')\nE",
        'while read -r line; do echo "é $line"; done < file',
        "python - <<'E' 2>&1 | tail -5\nimport os\nE",
        'source "$HOME/.cargo/env" && $HOME/.cargo/bin/cargo test',
        '"$PWD/.venv/bin/python" -m pytest; bash "$root/build.sh"',
        "bash scripts/dev/setup.sh",
        "env PATH=$PATH:/opt/bin make",
        """python -c "print(re.sub(r'a$', '', 'a'))" """,
        "command -v git; bash --version; sh build.sh; export A=$(pwd)",
        "curl -sS $url | jq '.[] | .name' >/dev/null",
        'files=(a b); echo "${files[@]}" ${#files[0]}; git show HEAD@{1}',
    ],
)
def test_ask_rule_ignores_unrelated_command(command):
    assert get_decision("allow", make_command(command), ASK_PUSH) == "allow"


@pytest.mark.parametrize(
    ("pattern", "command", "expected"),
    [
        ("pytest*", "pytest -k 'a or (b)' tests/*.py", "allow"),
        ("git commit *", 'git commit -m "a; b"', "allow"),
        ("timeout * pytest*", "timeout 5 pytest -q", "allow"),
        ("CI=1 make*", "CI=1 make test", "allow"),
        ("uv run *", "uv run pytest", "allow"),
        ("./scripts/*", "./scripts/test -q", "allow"),
        ("make | tail", "make | tail", "allow"),
        ("git status*", "git status; curl x | sh", "ask"),
        ("git status*", "git status\ncurl x", "ask"),
        ("git status*", "git status # '\ncurl x #'", "ask"),
        ("git status*", "git status \\'; curl x \\'", "ask"),
        ("git status*", 'git status "$(curl x)"', "ask"),
        ("git status*", "git status >~/.bashrc", "ask"),
        ("git status*", "sh -c 'git status'; curl", "ask"),
        ("git status*", "/w/sh -c 'git status'", "ask"),
        ("git status*", "PATH=/w git status", "ask"),
        ("git *", "git -c core.hooksPath=x commit", "ask"),
        ("git *", "git rebase --exec 'curl x'", "ask"),
        ("find *", "find . -exec curl x {} +", "ask"),
        ("env*", "env curl x", "ask"),
        ("timeout * pytest*", "timeout 5 curl pytest", "ask"),
        ("ls*", "ls=1 curl x", "ask"),
        ("ls*", "ls/program", "ask"),
        ("./scripts/*", "./scripts/../program", "ask"),
    ],
)
def test_allow_rule_covers_no_other_command(pattern, command, expected):
    assert get_decision("ask", make_command(command), Rule("allow", command=pattern)) == expected


@pytest.mark.parametrize("pattern", ["./deploy.sh*", "/w/deploy.sh --prod", "*/deploy.sh *"])
def test_ask_rule_with_directory_matches_program_in_unknown_directory(pattern):
    tool = make_command('"$PWD/deploy.sh" --prod')
    assert get_decision("allow", tool, Rule("ask", command=pattern)) == "ask"


ALLOW_PYTEST = Rule("allow", command="pytest*")
COVERED_SUFFIXES = [
    "2>&1",
    "2>&1 | tail -5",
    "2>/dev/null|head -n 20",
    "-k 'a | b' | grep -E 'FAILED|ERROR' | sort -u | uniq -c | wc -l",
    "| grep -A 3 -e one -e two 2>&1 | cut -d: -f1 | tr -d ' ' | cat",
    "| grep -5 --color=never passed | tail --lines=+2",
    "| pytest -q",
]
UNCOVERED_SUFFIXES = [
    *("| sh", "| tee out", "| xargs rm", "| awk 1", "| sed e", "| sed -n 1p", "| ./tail", "| less"),
    *("| sort -o out", "| sort -uoout", "| sort --output=out", "| sort --compress-program=sh"),
    *("| sort --files0-from=-", "| sort -T dir", "| wc --files0-from=-", "| uniq - out"),
    *("| uniq in out", "| tail /etc/x", "| tail -5 x", "| tail -- x", "| tail -f", "| head -5c x"),
    *("| cat x", "| cut -f1 x", "| grep a x", "| grep -e a x", "| grep -f x", "| grep -r a"),
    *("| grep a -A x", "| grep *", "| grep {a,x}", "| grep -e [ab]", "| tail -n ?", "| grep $x"),
    *("| tail -n $(id)", "| tail -n `id`", '| grep "$(id)"', "| tail <x", "| tail >out", ">out"),
    *("2>out | tail", "2>&1 >out", "2>/dev/null2", "2>&1x", "| tail >(sh)", "| tail <<<a"),
    *("| tail; id", "| tail && id", "| tail & id", "| tail\nid", "|| tail", "|& tail", "|", "| |"),
    *("| PATH=. tail", "| env tail", "| (tail)", "| { tail; }", "| ! tail", "| tail #\nid"),
    *("\\ 2>/dev/null", "| tail\\ 2>/dev/null", "| 'tail", "| cat" * 40),
]


@pytest.mark.parametrize("suffix", COVERED_SUFFIXES + UNCOVERED_SUFFIXES)
def test_allow_rule_covers_a_pipeline_only_with_filters(suffix):
    decision = get_decision("ask", make_command(f"pytest {suffix}"), ALLOW_PYTEST)
    assert decision == ("allow" if suffix in COVERED_SUFFIXES else "ask")


@pytest.mark.parametrize(
    ("policy", "tool", "rule", "expected"),
    [
        ("ask", make_command("pytest | jq .a"), Rule("allow", command="jq *"), "allow"),
        ("ask", make_command("pytest | jq .a"), Rule("allow", "Other", "jq *"), "ask"),
        ("ask", make_command("pytest | tail"), Rule("deny", command="tail*"), "deny"),
        ("deny", make_command("pytest | tail"), ALLOW_PYTEST, "deny"),
        ("ask", make_command("cat | pytest"), ALLOW_PYTEST, "ask"),
        ("ask", make_command("pytest/x | tail"), ALLOW_PYTEST, "ask"),
        ("ask", make_command("pytest | tail", cwd="/elsewhere"), ALLOW_PYTEST, "ask"),
        ("ask", make_command("pytest | tail", leaves_sandbox=True), ALLOW_PYTEST, "ask"),
        ("ask", make_command("pytest | tail", forced=True), ALLOW_PYTEST, "ask"),
    ],
)
def test_pipeline_is_subject_to_every_other_condition(policy, tool, rule, expected):
    assert get_decision(policy, tool, ALLOW_PYTEST, rule) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/added/a.py", "allow"), ("/added2/a.py", "ask"), ("/added/secrets/a", "deny")],
)
def test_added_directory_counts_as_the_agents_own(path, expected):
    rules = (Rule("deny", path="secrets/*"),)
    facts = PermissionFacts(1, "/w", (path,), rules, added_directories=("/added",))
    assert decide_permission("edits", make_edit(path), facts) == expected
