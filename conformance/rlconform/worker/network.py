"""A network namespace with nothing but loopback, for the stack and all that it starts."""

import ctypes
import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP_AND_RUNNING = 0x8914, 0x41


def _enter() -> None:
    """Root takes no user namespace, in which it would lose other users' files."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)):
        raise OSError("unshare")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if user else ():
        Path("/proc/self", name).write_text(text)
    with socket.socket() as endpoint:
        fcntl.ioctl(endpoint, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP_AND_RUNNING))


def leave_the_network() -> bool:
    """Whether the system allows it. A child tries first, since some refuse only halfway, and there is no way back."""
    if not (child := os.fork()):
        with suppress(BaseException):
            _enter()
            os._exit(0)
        os._exit(1)
    with suppress(OSError):
        if os.waitpid(child, 0)[1] == 0:
            _enter()
            os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
            return True
    return False
