"""Locks between processes, which end with their holder even if it is killed on another machine."""

import errno
import logging
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, SoftFileLease

log = logging.getLogger(__name__)

# A lease that its holder has not renewed for so long is free. All who share a lock must agree on this.
LEASE_SECONDS = 30.0
# One who does not wait for a live holder must still outwait a dead one.
PATIENCE = LEASE_SECONDS + 5
# How Lustre, NFS and FUSE mounts say that they have no `flock`.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def lock(path: Path, wait: bool) -> AbstractContextManager[object]:
    """Take the lock that a file stands for. The file stays.

    Without `flock`, filelock would keep a marker that only the machine which made it can tell to be stale. A lease
    serves all machines, but comes second: a holder that is merely suspended loses it.

    Args:
        path: The file.
        wait: Whether to wait for another holder. If not, that raises TimeoutError.

    Returns:
        A context that releases the lock.
    """
    try:
        return FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    path.touch()
    lease = SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS)
    if Path(lease.lock_file).exists() and not wait:
        log.info("Waiting up to %.0f seconds to see whether the holder of %s is still running.", PATIENCE, path)
    return lease.acquire(timeout=-1 if wait else PATIENCE)
