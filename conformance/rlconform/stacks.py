"""The stacks that have a shipped adapter, and the releases of each that the suite has been run on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stack:
    name: str  # Of its adapter, its package and its faults.
    title: str
    project: str  # On GitHub.
    listed: tuple[str, ...]  # The versions that have a list of known deviations, with the newest last.
    requirements: tuple[str, ...]  # For pip, from the project's root: what the stack imports on a CPU.
    python: str = "3.11"
    older: tuple[str, ...] = ()  # The versions that run under transformers 4, and have no list.

    @property
    def repository(self) -> str:
        return f"https://github.com/{self.project}"

    @property
    def releases(self) -> list[str]:
        return [f"{self.name}-{version}" for version in self.listed]


STACKS = {
    stack.name: stack
    for stack in (
        Stack(
            "verl",
            "verl",
            "verl-project/verl",
            ("0.7.1", "0.8.0", "0.9.0", "0.9.1"),
            ("-r", "tests/stacks/verl.txt"),
            python="3.12",
            older=("0.1", "0.2.0.post2", "0.3.0.post1", "0.4.1", "0.5.0", "0.6.1", "0.7.0"),
        ),
        Stack("trl", "TRL", "huggingface/trl", ("1.20",), ("trl==1.20.*",)),
        Stack("openrlhf", "OpenRLHF", "OpenRLHF/OpenRLHF", ("0.11.2",), ("-r", "tests/stacks/others.txt")),
        Stack("skyrl", "SkyRL", "NovaSky-AI/SkyRL", ("0.5.0",), ("-r", "tests/stacks/others.txt"), python="3.12"),
    )
}
BACKENDS = ("reference", *STACKS)
RELEASES = [release for stack in STACKS.values() for release in stack.releases]
