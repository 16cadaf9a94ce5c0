"""A third party's adapter with one operation. TROUBLE says how it misbehaves when asked about gemma4."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from rlconform.backends import Adapter, Unsupported, stack_call

MARKUP = "\x1b[2J[bold red]<script>document.title='owned'</script>]]>\x00"


def hang():
    """With the GIL, and with a child in a session of its own."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    if "PID_FILE" in os.environ:
        Path(os.environ["PID_FILE"]).write_text(f"{os.getpid()} {child.pid}\n")
    ctypes.PyDLL(None).sleep(600)


def junk():
    print('{"id": 1, "result": null}')
    os.write(1, b'\xff\xfe{"id": 2, "res')


def refuse(message="no"):
    with stack_call():
        raise ValueError(message)


def unsupported():
    raise Unsupported("no builder here")


def wrapped():
    with stack_call():
        raise RuntimeError("error in call to target") from Unsupported("no service here")


TROUBLES = {
    "exit": lambda: os._exit(3),
    "segfault": lambda: ctypes.string_at(0),
    "hang": hang,
    "junk": junk,
    "prompt": lambda: input("Trust this code? "),
    "sys.exit": lambda: sys.exit("bye"),
    "bug": lambda: {}["key"],
    "refuse": refuse,
    "markup": lambda: refuse(MARKUP),
    "unsupported": unsupported,
    "wrapped": wrapped,
}


class Toy(Adapter):
    name = "toy"

    def describe(self):
        if os.environ.get("TROUBLE") == "start":
            import no_such_stack  # noqa: F401
        return super().describe()

    def choose_builder(self, model_type, processor, **_):
        trouble = os.environ.get("TROUBLE", "")
        if model_type == "gemma4" or trouble.endswith("!"):
            if trouble == "shapeless":
                return {}
            TROUBLES.get(trouble.rstrip("!"), lambda: None)()
        multimodal = processor == "multimodal" and (trouble, model_type) != ("wrong", "gemma4")
        return {"classes": ["QwenVLContinuousTokenBuilder" if multimodal else "Text"], "multimodal": multimodal}
