"""Event sequence numbers that `CheckpointFile` recovers from its files."""

import random

import pytest

from corral.actors.session.io.checkpoint_file import CheckpointFile
from corral.protocol.storage import event_log


@pytest.mark.parametrize("seed", range(20))
def test_seq_is_contiguous_across_deletions_and_torn_logs(tmp_path, seed):
    rng, log_path = random.Random(seed), tmp_path / "agent/events"
    first_seq, last_seq = 1, 0
    for _ in range(12):
        checkpoint_file = CheckpointFile(log_path)
        assert (checkpoint_file.seq, checkpoint_file.error) == (last_seq, None)
        for _ in range(rng.randint(2, 4)):
            last_seq += 1
            checkpoint_file.write(
                rng.randbytes(rng.choice([1, 50_000])), b'{"seq":%d,}\n' % last_seq, last_seq
            )
        after = rng.randint(0, last_seq)
        expected = list(range(max(first_seq, after + 1), last_seq + 1))
        assert list(map(event_log.get_seq, event_log.read_lines(log_path, after))) == expected
        action = rng.choice(["shrink", "delete", "unlink", "tear"])
        if action == "shrink":
            checkpoint_file.shrink_slots()
        elif action == "tear":
            log_path.write_bytes(log_path.read_bytes() + b'{"seq":')
        else:
            checkpoint_file.delete_output() if action == "delete" else log_path.unlink()
            first_seq = last_seq + 1
        checkpoint_file.close()
