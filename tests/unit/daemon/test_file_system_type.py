"""Lookup of a path's file system type in the mount table."""

import pytest

from corral.actors.daemon import state_check

MOUNT_TABLE = rb"""/dev/vda / ext4 rw 0 0
server:/home /home nfs4 rw 0 0
/dev/vdb /home/local\040disk xfs rw 0 0
/dev/vdc /data ext4 rw 0 0
//server/share /data cifs rw 0 0
"""


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/user/journal", "nfs4"),
        ("/homework/journal", "ext4"),
        ("/home/local disk/journal", "xfs"),
        ("/data/journal", "cifs"),
    ],
)
def test_file_system_type_comes_from_deepest_mount(path, expected):
    assert state_check.find_file_system_type(path, MOUNT_TABLE) == expected
