"""`sandbox.py SCRATCH FOLDER COMMAND...` runs a command that can change only SCRATCH/shared, and has no network.

It gets namespaces of its own, in which every mount is read-only. /tmp and the trees around FOLDER, the working
directory and HOME are overlaid, so that a script can write its log as usual, and the writes are gone when it ends. This
needs Linux 5.12.
"""

import ctypes
import os
import re
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

REFUSAL = "refusal"  # The file in SCRATCH that says why the command was not run.

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND, MS_PRIVATE = 0x1000, 0x40000
SYS_MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1


def libc(function: str, *arguments: object) -> None:
    words = [os.fsencode(word) if isinstance(word, str | Path) else word for word in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*words) != 0:
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def set_mounts(path: Path, flags: int, *, add: int = 0, remove: int = 0) -> None:
    attributes = struct.pack("4Q", add, remove, MS_PRIVATE, 0)
    libc("syscall", SYS_MOUNT_SETATTR, AT_FDCWD, path, flags, attributes, ctypes.c_size_t(len(attributes)))


def top_of_tree(folder: Path) -> Path:
    """The highest folder from which one overlay makes `folder` writable: past no mount and no other user's folder."""
    escaped = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    mounts = [re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), mount) for mount in escaped]
    above_a_mount = {parent for mount in mounts for parent in Path(os.fsdecode(mount)).parents}
    while folder.parent not in above_a_mount and folder.stat().st_uid == os.getuid():
        folder = folder.parent
    return folder


def enter(scratch: Path, folder: Path) -> None:
    trees = sorted({*(top_of_tree(each) for each in (folder, Path.cwd(), Path.home()) if each.is_dir()), Path("/tmp")})
    user, group = os.getuid(), os.getgid()
    libc("unshare", CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    set_mounts(Path("/"), AT_RECURSIVE, add=MOUNT_ATTR_RDONLY)

    # Descriptors keep a folder within reach under an overlay, and spare the mount's options any quoting.
    def held(path: Path) -> Path:
        return Path(f"/proc/self/fd/{os.open(path, os.O_PATH)}")

    real_scratch = held(scratch)
    libc("mount", "tmpfs", scratch / "layers", "tmpfs", 0, "size=256m")
    layers = held(scratch / "layers")
    for number, tree in enumerate(trees):
        upper, work = layers / f"upper{number}", layers / f"work{number}"
        upper.mkdir()
        work.mkdir()
        with suppress(OSError):  # Some file systems take no overlay. They stay read-only.
            libc("mount", "overlay", tree, "overlay", 0, f"lowerdir={held(tree)},upperdir={upper},workdir={work}")
    if not any(path.is_relative_to("/dev/shm") for path in (scratch, *trees)):
        with suppress(OSError):  # Python's locks between processes live there.
            libc("mount", "tmpfs", "/dev/shm", "tmpfs", 0, "size=64m")
    libc("mount", real_scratch / "shared", scratch / "shared", None, MS_BIND, None)
    set_mounts(scratch / "shared", 0, remove=MOUNT_ATTR_RDONLY)


def main(scratch: Path, folder: Path, command: list[str]) -> None:
    working_directory = Path.cwd()
    (scratch / "layers").mkdir(exist_ok=True)
    with (scratch / REFUSAL).open("w") as refusal:
        try:
            enter(scratch, folder)
        except (OSError, AttributeError) as error:  # Other systems than Linux lack the functions.
            refusal.write(str(error))
            return
    os.chdir(working_directory)  # Into its overlay.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    os.execv(command[0], command)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
