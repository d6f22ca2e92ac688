"""`replay` refuses a line of unbounded length in bounded memory."""

import resource

import pytest


@pytest.mark.parametrize("header", [b"", b'{"type":"trace","version":1,"release":"0"}\n'])
def test_sparse_file_without_newline_is_refused(home, header):
    with open(home.work / "disk.img", "wb") as file:
        file.write(header)
        file.truncate(4 << 30)

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    result = home.cli("replay", "disk.img", preexec_fn=limit_memory)
    assert result.code == 2 and "not a valid trace" in result.stderr, result
