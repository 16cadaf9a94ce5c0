"""`sandbox.py REFUSAL WRITABLE... -- COMMAND...` runs a command that can change only those folders, and has no network.

Landlock and seccomp do that with no privilege. A kernel without Landlock gets namespaces in which every mount is
read-only. If neither works, the command is not run, and the file REFUSAL says why.
"""

import ctypes
import errno
import os
import platform
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF, MOUNT_SETATTR = 444, 445, 446, 442
WRITE_FILE, REMOVE_AND_MAKE, REFER, TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
REMOVE_FILE, MAKE_SOCKET = 0x20, 0x200
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND, MS_PRIVATE, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 0x1000, 0x40000, -100, 0x8000, 1
SINKS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty")

# By architecture: `socket`, `connect` and `truncate`, and then what Landlock does not cover. Those are the forms of
# chmod, chown, utime, setxattr and removexattr.
SYSCALLS = {
    "x86_64": (41, 42, 76, [90, 91, 268, 452, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199]),
    "aarch64": (198, 203, 45, [52, 53, 452, 54, 55, 88, 5, 6, 7, 14, 15, 16]),
}
LOAD, AND, IF_EQUAL, RETURN, ALLOW, ERRNO = 0x20, 0x54, 0x15, 0x06, 0x7FFF0000, 0x50000


def libc(function: str, *arguments: object) -> int:
    words = [os.fsencode(word) if isinstance(word, str) else word for word in arguments]
    longs = [ctypes.c_long(word) if isinstance(word, int) else word for word in words]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*longs)) < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    return result


def install_filter(program: list[tuple[int, int, int, int]]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def answering(number: int, error: int) -> list[tuple[int, int, int, int]]:
    """Instructions after which that system call does nothing, and returns the error. With 0 it succeeds."""
    return [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, number), (RETURN, 0, 0, ERRNO | error)]


def _filter_syscalls() -> None:
    """Nothing connects, and no datagram leaves. A process group of one only listens."""
    new_socket, connect, truncate, on_metadata = SYSCALLS[platform.machine()]
    errors = {connect: errno.ENETUNREACH, truncate: errno.EACCES, **dict.fromkeys(on_metadata, 0)}
    program = [instruction for each in errors.items() for instruction in answering(*each)]
    program += [(IF_EQUAL, 0, 7, new_socket), (LOAD, 0, 0, 16)]  # Its family, and then its type.
    program += [(IF_EQUAL, 5, 0, socket.AF_UNIX), (IF_EQUAL, 4, 0, socket.AF_NETLINK), (LOAD, 0, 0, 24)]
    program += [(AND, 0, 0, 0xF), (IF_EQUAL, 1, 0, socket.SOCK_STREAM), (RETURN, 0, 0, ERRNO | errno.ENETUNREACH)]
    install_filter([*program, (RETURN, 0, 0, ALLOW)])


def restrict_writes(writable: list[str], for_sockets: Sequence[str] = ()) -> None:
    version = libc("syscall", LANDLOCK_CREATE_RULESET, None, 0, 1)
    rights = WRITE_FILE | REMOVE_AND_MAKE | REFER * (version >= 2) | TRUNCATE * (version >= 3)
    rules = libc("syscall", LANDLOCK_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    places = dict.fromkeys(SINKS, WRITE_FILE | TRUNCATE) | dict.fromkeys(for_sockets, MAKE_SOCKET | REMOVE_FILE)
    for path in filter(os.path.exists, [*writable, *places]):
        allowed = rights if path in writable else rights & places[path]
        libc("syscall", LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", allowed, os.open(path, os.O_PATH)), 0)
    libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("syscall", LANDLOCK_RESTRICT_SELF, rules, 0)


def landlock(writable: list[str]) -> None:
    restrict_writes(writable)
    _filter_syscalls()


def namespaces(writable: list[str]) -> None:
    def set_mounts(path: str, flags: int, add: int, remove: int) -> None:
        libc("syscall", MOUNT_SETATTR, AT_FDCWD, path, flags, struct.pack("4Q", add, remove, MS_PRIVATE, 0), 32)

    user, group, folder = os.getuid(), os.getgid(), Path.cwd()
    try:  # Root loses other users' files in a user namespace.
        libc("unshare", CLONE_NEWNS | CLONE_NEWNET)
    except OSError:
        libc("unshare", CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    set_mounts("/", AT_RECURSIVE, MOUNT_ATTR_RDONLY, 0)
    for path in filter(os.path.exists, writable):
        libc("mount", path, path, None, MS_BIND, None)
        set_mounts(path, 0, 0, MOUNT_ATTR_RDONLY)
    os.chdir(folder)  # Onto its new mount.


def main(refusal: Path, writable: list[str], command: list[str]) -> None:
    causes = []
    for confine in (landlock, namespaces):
        try:
            confine(writable)
        except (OSError, AttributeError, KeyError) as error:  # Other systems and architectures lack the functions.
            causes.append(f"{confine.__name__}: {error}")
            continue
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
        os.execv(command[0], command)
    refusal.write_text(", ".join(causes))


if __name__ == "__main__":
    end = sys.argv.index("--")
    main(Path(sys.argv[1]), sys.argv[2:end], sys.argv[end + 1 :])
