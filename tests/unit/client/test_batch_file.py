"""Valid batch files, and the errors that are reported for invalid ones."""

import random
import re
from pathlib import Path

import pytest

from corral import CorralError
from corral.client.batch.file import TASK_OPTIONS, load_batch
from corral.client.batch.toml_source import BatchSource
from corral.protocol.storage.home import Home

ROOT = Path(__file__).parents[3]
VALID_FILE = '[defaults]\nprovider = "demo"\n[[task]]\nid = "a"\nprompt = "hi"\n'  # five lines
NOT_TOML = ": This is not TOML: Invalid value (at line 6, column 9)."
INLINE_FILE = """defaults = { provider = "demo" }
task = [
  { id = "a", prompt = "hi", env = { A = "}" } },
  {
    id = "b", prompt = "hi",
    mode = 2
  },
]
"""
NEXT_TASK = '[[task]]\nprompt = "hi"\n'


@pytest.fixture
def load_text(tmp_path):
    def load_text(content, **overrides):
        path = tmp_path / "b.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_batch(BatchSource(str(path)), Home(), overrides)

    return load_text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (
            VALID_FILE + 'verfy = "x"',
            ":6: task 'a': There is no option 'verfy'. Did you mean 'verify'?",
        ),
        (VALID_FILE + 'attach = ["missing"]', ":6: task 'a': Invalid attach: cannot read"),
        (VALID_FILE + 'add-dir = "missing"', ":6: task 'a': Invalid add_dir"),
        (VALID_FILE + 'fallback = "nobody:m"', ":6: task 'a': Invalid fallback: There is no"),
        (VALID_FILE + "mcp_config = { a = 1 }", ":6: task 'a': Invalid mcp_config"),
        (VALID_FILE + "attempts = 2", ":3: task 'a': --attempts sends a failed check"),
        (VALID_FILE + 'fork = "a"', ":3: task 'a': It waits for itself"),
        (VALID_FILE + 'timeout = "soon"', ":6: task 'a': Invalid timeout"),
        (VALID_FILE + 'permissions = "all"', ":6: task 'a': Invalid permissions"),
        (VALID_FILE + 'worktree = "no"', ":6: task 'a': Invalid worktree: write true or false"),
        (VALID_FILE + 'cwd = "missing"', ":6: task 'a': Invalid cwd"),
        (VALID_FILE + 'input = "missing"', ":6: task 'a': Invalid input"),
        (VALID_FILE + "env = { A = 1 }", ":6: task 'a': Invalid env"),
        (VALID_FILE + 'key = "k"', ":6: task 'a': 'key' cannot be set"),
        (VALID_FILE + "jobs = 2", ":6: task 'a': `jobs` applies to the whole batch"),
        (VALID_FILE + "keep = true\narchive = true", ":3: task 'a': --archive ends the process"),
        (
            VALID_FILE + 'after = ["aa"]',
            ":6: task 'a': `after` names 'aa', which is no task. Did you",
        ),
        (
            VALID_FILE + f'after = "b"\n{NEXT_TASK}id = "b"\nafter = "a"',
            ":6: task 'a': It waits for itself",
        ),
        (VALID_FILE + NEXT_TASK, ":6: task 2: It has no `id`"),
        (VALID_FILE + NEXT_TASK + 'id = "a"', ":8: task 'a': Task number 1 has this id too"),
        (
            VALID_FILE + NEXT_TASK + 'id = "a#2"',
            ":8: task 'a#2': An `id` is one line of text, without `#`",
        ),
        (VALID_FILE + '[[task]]\nid = "b"', ":6: task 'b': Invalid prompt: it is missing"),
        (
            VALID_FILE + f'branch = "x"\n{NEXT_TASK}id = "b"\nbranch = "x"',
            ":10: task 'b': Task 'a' has this",
        ),
        (VALID_FILE + 'model = """\n[[task]]\nmode = 1"""\nmode = 2', ":9: task 'a': Invalid mode"),
        (VALID_FILE + 'env = {\n  mode = "1",\n}\nmode = 2', ":9: task 'a': Invalid mode"),
        (VALID_FILE + '"mode" = 2', ":6: task 'a': Invalid mode"),
        (VALID_FILE + "stall-timeout = 0", ":6: task 'a': Invalid stall_timeout"),
        (VALID_FILE + "env.value = 1", ":6: task 'a': Invalid env"),
        (VALID_FILE + "[task.env]\nkey_line = 1", ":7: task 'a': Invalid env"),
        (VALID_FILE + 'host = ""', ":6: task 'a': Invalid host"),
        (VALID_FILE + 'host = "h"\ncwd = 1', ":7: task 'a': Invalid cwd"),
        (
            (VALID_FILE + "mode = 2").replace("\n", "\r\n").encode("utf-8-sig"),
            ":6: task 'a': Invalid",
        ),
        (VALID_FILE.replace("\n", "\r\n") + "model = m", f'{NOT_TOML} Text needs "quotes"'),
        (INLINE_FILE, ":6: task 'b': Invalid mode"),
        (
            INLINE_FILE.replace("mode", "title").replace("demo", "dmeo"),
            ":1: [defaults]: There is no",
        ),
        (INLINE_FILE.replace("mode = 2", "") + "jobs = 0", ":9: Invalid jobs"),
        (VALID_FILE.replace("demo", "dmeo"), ":2: [defaults]: There is no provider 'dmeo'"),
        (VALID_FILE.replace("[[task]]", "[task]"), ": Begin each task with [[task]]"),
        (
            VALID_FILE.replace("[[task]]", "[[tasks]]"),
            ":3: There is no option 'tasks'. Did you mean",
        ),
        ("jobs = 0\n" + VALID_FILE, ":1: Invalid jobs"),
        ("budget = -1\n" + VALID_FILE, ":1: Invalid budget"),
        (
            'model = "m"\n' + VALID_FILE,
            ":1: 'model' is an option of tasks. Move it under [defaults].",
        ),
        (VALID_FILE + "model = m", f'{NOT_TOML} Text needs "quotes"'),
        (
            VALID_FILE + "model = “m”",
            f"{NOT_TOML} The character there is LEFT DOUBLE QUOTATION MARK",
        ),
        (
            VALID_FILE + "model =\xa0'm'",
            f"{NOT_TOML.replace('9', '8')} The character there is NO-BREAK",
        ),
        ("budget = 1\n" + VALID_FILE, ":4: task 'a': 'demo' reports no cost"),
        (VALID_FILE.encode("utf-16"), ": TOML must be saved as UTF-8"),
        ("", ": There are no tasks"),
    ],
)
def test_invalid_file_error_names_line_task_and_cause(load_text, content, expected_message):
    with pytest.raises(CorralError, match=re.escape(f"b.toml{expected_message}")):
        load_text(content)


def test_parallel_tasks_on_one_branch_are_rejected(load_text):
    def format_tasks(**after_by_id):
        tables = (
            f'{NEXT_TASK}id = "{name}"\nafter = {after}\n' for name, after in after_by_id.items()
        )
        return VALID_FILE.replace("[defaults]", '[defaults]\nbranch = "x"') + "".join(tables)

    assert len(load_text(format_tasks(b=["a"], c=["a", "b"])).tasks) == 3
    with pytest.raises(CorralError, match="Task 'b' has this branch too"):
        load_text(format_tasks(b=["a"], c=["a"]))


def test_task_options_override_cli_options_and_defaults(load_text, tmp_path):
    (tmp_path / "sub").mkdir()
    defaults = '[defaults]\nmodel = "file"\ncwd = "sub"\nenv = { A = "file", B = "file" }'
    second_task = f'{NEXT_TASK}id = 2\nmodel = "own"\nenv = ["B=own"]\nstall-timeout = 5'
    content = "jobs = 1\n" + VALID_FILE.replace("[defaults]", defaults) + second_task
    batch = load_text(content, model="override", jobs=3, env={"C": "override"})
    a, b = (task.options for task in batch.tasks.values())
    assert (batch.jobs, a["model"], b["model"], b["stall_timeout"]) == (3, "override", "own", 5)
    assert b["env"] == {"A": "file", "B": "own", "C": "override"}
    assert a["cwd"] == str(tmp_path / "sub")


def test_bom_and_crlf_give_same_batch(load_text):
    clean = VALID_FILE.replace('"hi"', '"""\ncafé\ncrème"""')
    assert load_text("\ufeff\r\n" + clean.replace("\n", "\r\n") + "\r\n") == load_text(clean)


def test_composed_and_decomposed_ids_match(load_text):
    batch = load_text(
        VALID_FILE.replace('"a"', '"cafe\u0301"') + f'{NEXT_TASK}id = "b"\nafter = "caf\xe9"'
    )
    assert batch.tasks["b"].after[0] in batch.tasks


def test_invalid_option_values_raise_only_corral_error(load_text):
    values = ["1", "-1.5", "nan", "inf", "true", '""', '"~nobody-at-all/x"', '"\\u0000"', "[]"]
    values += ["[[1]]", "{ a = 1 }", "2031-05-04", "2031-05-04T10:00:00", "10:00:00", "9" * 400]
    rng, error_count = random.Random(3), 0
    for name in sorted({*TASK_OPTIONS, "id", "after", "jobs", "key", "parent"}):
        for value in values:
            line = f"{name} = {value}\n"
            task = re.sub(rf"(?m)^{name} = .*\n", "", VALID_FILE) + line
            try:
                load_text(
                    line + VALID_FILE if rng.random() < 0.2 or name in ("key", "parent") else task
                )
            except CorralError:
                error_count += 1
    assert error_count > 300


def test_example_batches_are_valid(load_text):
    in_docs = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/batch.md").read_text(), re.DOTALL)
    in_config = [path.read_text() for path in (ROOT / "config/batches").iterdir()]
    assert all(load_text(example).tasks for example in [*in_docs, *in_config])


def test_agent_options_are_relative_to_the_file_and_outages_are_waited_out(load_text, tmp_path):
    (tmp_path / "s.json").write_text("{}")
    defaults = '[defaults]\nschema = "s.json"\nadd_dir = "."\nattach = ["s.json"]\n'
    tasks = load_text(
        VALID_FILE.replace("[defaults]\n", defaults)
        + f'allow = "ls*"\n{NEXT_TASK}id = "b"\noutage_timeout = 0\nhost = "h"\nfork = "a"'
    ).tasks
    path = str(tmp_path / "s.json")
    expected = {"schema": path, "attach": [path], "add_dir": [str(tmp_path)], "allow": ["ls*"]}
    expected |= {"outage_timeout": "6h", "waits_for_login": True}
    assert tasks["a"].options.items() >= expected.items()
    assert tasks["b"].options.items() >= {"outage_timeout": 0, "add_dir": "."}.items()
    assert (tasks["b"].after, "provider" in tasks["b"].options) == (("a",), False)
