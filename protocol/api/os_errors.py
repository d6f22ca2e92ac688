"""The next step after an OSError. Keepers use this, so it imports only the standard library."""

import errno

_ADVICE = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some disk space, or raise the quota",
    errno.EMFILE: (
        "Run fewer agents at once (limits.max_running), or restart the daemon under a higher "
        "hard limit on open files (ulimit -Hn)"
    ),
    errno.ENFILE: "Close other programs, or raise the system's limit on open files (fs.file-max)",
    errno.EAGAIN: "End some processes, or raise the limit on their number (ulimit -u, pids.max)",
    errno.ENOMEM: "Free some memory, or raise the limit on it (ulimit -v)",
    errno.EFBIG: "Restart the daemon under a higher hard limit on file size (ulimit -Hf)",
    errno.EROFS: "Mount the file system for writing",
    errno.EACCES: "Correct the permissions",
    errno.EPERM: "Correct the permissions",
}


def get_advice(error: OSError) -> str:
    """Return a sentence that names the next step."""
    return f"{_ADVICE.get(error.errno or 0, 'Correct that')}, then repeat the request."
