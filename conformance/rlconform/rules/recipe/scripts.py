"""Launch scripts: the backend's own, and those given with `--recipe`."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from rlconform.errors import Deviation
from rlconform.protocol import NotAdapted, Unsupported, WrongEnvironment
from rlconform.protocol.startup import Composed
from rlconform.rules.wiring.parts import custom_code_that_ran
from rlconform.rules.wiring.trust import without_trust
from rlconform.scripts import capture as scripts
from rlconform.scripts.launches import VISIBLE, Launch
from rlconform.testing import Backend, Scope, Workspace, cases, expect, require, rule
from rlconform.testing.catalog import Own
from rlconform.testing.golden import Golden

ONE_RECIPE = "verl PR 5950: one script for every device"
QUICK_SCRIPTS = 20  # A backend with more of its own has them checked in the full tier.
# What bash says of a mistake in a script. A variable in capitals, or an argument, may be the caller's to give.
MISTAKE = re.compile(r"syntax error|bad substitution|unexpected EOF|: \w*[a-z]\w*(\[.*\])?: unbound variable")


def all_scripts(scope: Scope) -> dict[str, Path]:
    found = {name: Path(path) for name, path in scope.offers.get("recipes", {}).items()}
    names = [Path(path).name for path in scope.options.recipe]
    for number, (name, path) in enumerate(zip(names, scope.options.recipe, strict=True), start=1):
        found[Own(f"own-{name}" if names.count(name) == 1 else f"own-{number}-{name}")] = Path(path)
    return found


def every(scope: Scope) -> Iterator[dict[str, str]]:
    for name, path in all_scripts(scope).items():
        yield from ({"script": name, "branch": branch} for branch in scripts.branches(path))


def quick(scope: Scope) -> Iterator[dict[str, str]]:
    few = len(scope.offers.get("recipes", ())) <= QUICK_SCRIPTS
    return (params for params in every(scope) if few or isinstance(params["script"], Own))


@functools.cache
def _captured(
    path: Path,
    content: bytes,
    branch: str,
    arguments: tuple[str, ...],
    scratch: Path,
    folder: Path | None,
    confined: bool,
) -> scripts.Capture:
    """Once for all rules."""
    return scripts.capture(path, arguments, scripts.variables_of(path, branch), scratch, folder, confined)


class Recipe:
    def __init__(self, backend: Backend, files: Workspace, script: str, branch: str, *arguments: str) -> None:
        self.backend = backend
        self.path = all_scripts(Scope(backend.options, backend.offers))[script]
        # A checkout's scripts are started from its root.
        root = None if isinstance(script, Own) else self.path.parents[len(Path(script).parts) - 1]
        self.capture = _captured(
            self.path, self.path.read_bytes(), branch, arguments, files.root, root, not backend.options.no_sandbox
        )

    def composed(self, *keys: str) -> list[tuple[Launch, Composed]]:
        """Each launch of a trainer. The case fails if the stack refuses one."""
        found, reason = [], NotAdapted(f"the script launches nothing: it {self.capture.ending}")
        for launch in self.capture.launches:
            try:
                found.append((launch, self.backend.call(launch.request(keys))))
            except NotAdapted as error:
                reason = error
        if not found:
            raise reason
        return found

    def read(self, *keys: str) -> list[tuple[Launch, Composed]]:
        """Whether they compose is a matter for `recipe.composes` alone."""
        try:
            return self.composed(*keys)
        except Deviation as deviation:
            raise Unsupported("the script's overrides do not compose") from deviation


@rule("recipe.runs", source=ONE_RECIPE)
@cases(quick)
@cases(every, tier="full")
def runs(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """A script runs to its end in a clean shell, on each of its device branches.

    An unset variable, or a space after a backslash, often breaks only the branch that its author does not use. A script
    may ask its caller for arguments and variables, and its host for files and programs. It then gets no verdict.
    """
    recipe = Recipe(backend, files, script, branch)
    capture = recipe.capture
    require(
        b"\r\n" not in recipe.path.read_bytes(),
        "it has Windows line endings, which bash misreads",
        expected="LF",
        observed="CRLF",
    )
    require(
        not capture.strays,
        "a line of overrides ran as a command of its own",
        expected="one command",
        observed=capture.strays,
    )
    if capture.status != 0:
        said = f"it {capture.ending}: {capture.errors}"
        if wanted := [*capture.absent, *capture.unanswered]:
            raise WrongEnvironment(f"the script needs {wanted[0]} of its own host")
        only_here = (
            "unbound variable" in capture.errors and Recipe(backend, files, script, "default").capture.status == 0
        )
        require(not (only_here or MISTAKE.search(capture.errors)), said, expected="status 0", observed=capture.ending)
        raise WrongEnvironment(f"the script needs something of its caller, which `rlconform check` can give: {said}")
    recipe.read()  # With real programs, it would have stopped there.


@rule("recipe.composes", source="The stack's own config schema")
@cases(quick)
@cases(every, tier="full")
def composes(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """Each trainer that a script launches exists, and its overrides compose against that trainer's schema.

    Keys are renamed, and nothing else runs the scripts that use them.
    """
    Recipe(backend, files, script, branch).composed()


@rule("recipe.device", source=ONE_RECIPE)
@cases(quick)
@cases(every, tier="full")
def device(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """A script passes its `device_name` on to the trainer, and asks for no more devices than it makes visible.

    Asked for more, Ray waits for ever.
    """
    recipe = Recipe(backend, files, script, branch)
    for launch, composed in recipe.read("trainer.device", "trainer.n_gpus_per_node"):
        values = composed["values"]
        if branch != "default" and ("trainer.device" in launch.given or scripts.selector(recipe.path) == "device_name"):
            expect("trainer.device", values["trainer.device"], branch)
        for kind, visible in launch.visible.items():
            count, wanted = len(set(visible.split(","))), values["trainer.n_gpus_per_node"] or 0
            enough = not visible or branch not in (kind, "default") or wanted <= count
            require(enough, f"{VISIBLE[kind]} is {visible}", expected=f"at most {count} devices", observed=wanted)


@rule("recipe.arguments-win", source=ONE_RECIPE)
@cases(quick)
@cases(every, tier="full")
def arguments_win(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """The caller's arguments reach the trainer, and win over the script's own.

    Of two values for a key, the later one wins. An argument that is dropped or overridden gives no error. A user's own
    script need not take any.
    """
    argument = "trainer.experiment_name=mine"
    recipe = Recipe(backend, files, script, branch, argument)
    code = scripts.code_of(recipe.path)
    launches = [launch for launch, _ in Recipe(backend, files, script, branch).read()]
    if re.search(r"\$\{?[1-9]", code) and not any(argument in launch.arguments for launch in recipe.capture.launches):
        raise NotAdapted("the script takes arguments of its own")
    if isinstance(script, Own) and not re.search(r"\$\{?[@*]", code):
        raise Unsupported("the script takes no arguments")
    for launch, _ in recipe.read()[-len(launches) :]:
        expect("last argument", [word for word in launch.arguments if "=" in word][-1:], [argument])


@rule(
    "recipe.idle-keys",
    level="should",
    source="A key that is accepted and never read is a setting that is silently lost",
)
@cases(quick)
@cases(every, tier="full")
def idle_keys(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """A script sets no key that the stack accepts and does not read, such as `data.trust_remote_code`.

    Hydra takes any key that starts with `+`, so that a stale or misspelt one goes unnoticed.
    """
    unread: set[str] = set()
    for launch, composed in Recipe(backend, files, script, branch).read():
        unread.update(composed["unread"])
        trusts = launch.given.get("data.trust_remote_code", "").lower() == "true"
        if trusts and not custom_code_that_ran(without_trust(backend, files, "v0", "llama", "data-only").output):
            unread.add("data.trust_remote_code")
    expect("set of keys that are not read", sorted(unread), [])


def ours(scope: Scope) -> Iterator[dict[str, str]]:
    return (params for params in every(scope) if params["script"] in scope.offers.get("pinned_recipes", ()))


@rule("recipe.values", source="The review of verl PR 5950, which recommends these values")
@cases(ours)
def values(backend: Backend, files: Workspace, golden: Golden, script: str, branch: str) -> None:
    """rlconform's own recipe has the same values on every device, apart from its device's overrides.

    No other stack's scripts are held to these numbers.
    """
    default = Recipe(backend, files, script, "default")
    keys = sorted(key for key in default.read()[-1][0].given if not key.endswith("_files"))
    launch, composed = Recipe(backend, files, script, branch).read(*keys)[-1]
    seen, common = composed["values"], default.read(*keys)[-1][1]["values"]
    on_device = ("trainer.device", "trainer.n_gpus_per_node", "trainer.test_freq")
    here, right = ({key: side[key] for key in keys if key not in on_device} for side in (seen, common))
    expect("common values", here, right)
    golden(f"recipe/{Path(script).stem}-{branch}", {"values": seen, "visible": launch.visible})
