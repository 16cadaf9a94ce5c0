"""Launch scripts: the backend's own, and those given with `--recipe`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlconform.errors import Deviation
from rlconform.protocol import NotAdapted, Unsupported
from rlconform.protocol.startup import ComposeCommand, Composed
from rlconform.rules.wiring.parts import custom_code_that_ran
from rlconform.rules.wiring.trust import without_trust
from rlconform.scripts import capture as scripts
from rlconform.testing import Backend, Scope, Workspace, cases, expect, require, rule
from rlconform.testing.catalog import Own
from rlconform.testing.golden import Golden

ONE_RECIPE = "verl PR 5950: one script for every device"
QUICK_SCRIPTS = 20  # A backend with more of its own has them checked in the full tier.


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


class Recipe:
    def __init__(self, backend: Backend, files: Workspace, script: str, branch: str, *arguments: str) -> None:
        self.backend = backend
        self.path = all_scripts(Scope(backend.options, backend.offers))[script]
        self.launch = scripts.capture(self.path, branch, arguments, files.root)
        self.given = {
            word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in self.launch.arguments if "=" in word
        }

    def request(self, *keys: str) -> ComposeCommand:
        if not self.launch.module:
            raise NotAdapted("the script starts no Python module")
        return ComposeCommand(module=self.launch.module, arguments=self.launch.arguments, keys=keys)

    def read(self, *keys: str) -> Composed:
        """Whether it composes is a matter for `recipe.composes` alone."""
        try:
            return self.backend.call(self.request(*keys))
        except Deviation as deviation:
            raise Unsupported("the script's overrides do not compose") from deviation


@rule("recipe.runs", source=ONE_RECIPE)
@cases(quick)
@cases(every, tier="full")
def runs(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """A script runs to its end in a clean shell, on each of its device branches.

    An unset variable, or a space after a backslash, often breaks only the branch that its author does not use.
    """
    recipe = Recipe(backend, files, script, branch)
    launch = recipe.launch
    require(
        b"\r\n" not in recipe.path.read_bytes(),
        "it has Windows line endings, which bash misreads",
        expected="LF",
        observed="CRLF",
    )
    ending = "ran out of time" if launch.status is None else f"exited with status {launch.status}"
    require(launch.status == 0, f"it {ending}: {launch.errors}", expected="status 0", observed=ending)
    require(
        not launch.strays,
        "a line of overrides ran as a command of its own",
        expected="one command",
        observed=launch.strays,
    )
    with suppress(NotAdapted):
        recipe.read()  # With real programs, it would have stopped there.


@rule("recipe.composes", source="The stack's own config schema")
@cases(quick)
@cases(every, tier="full")
def composes(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """A script's overrides compose against the stack's schema.

    Keys are renamed, and nothing else runs the scripts that use them.
    """
    backend.call(Recipe(backend, files, script, branch).request())


@rule("recipe.device", source=ONE_RECIPE)
@cases(quick)
@cases(every, tier="full")
def device(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """A script passes its `device_name` on to the trainer, and asks for no more devices than it makes visible.

    Asked for more, Ray waits for ever.
    """
    recipe = Recipe(backend, files, script, branch)
    values = recipe.read("trainer.device", "trainer.n_gpus_per_node")["values"]
    if branch != "default" and ("trainer.device" in recipe.given or scripts.selector(recipe.path) == "device_name"):
        expect("trainer.device", values["trainer.device"], branch)
    for kind, visible in recipe.launch.visible.items():
        count, wanted = len(set(visible.split(","))), values["trainer.n_gpus_per_node"] or 0
        enough = not visible or branch not in (kind, "default") or wanted <= count
        require(enough, f"{scripts.VISIBLE[kind]} is {visible}", expected=f"at most {count} devices", observed=wanted)


@rule("recipe.arguments-win", source=ONE_RECIPE)
@cases(quick)
@cases(every, tier="full")
def arguments_win(backend: Backend, files: Workspace, script: str, branch: str) -> None:
    """The caller's arguments reach the trainer, after all of the script's own.

    Of two values for a key, the later one wins. An argument that is dropped or overridden gives no error.
    """
    argument = "trainer.experiment_name=mine"
    recipe = Recipe(backend, files, script, branch, argument)
    if recipe.launch.status and not Recipe(backend, files, script, branch).launch.status:
        raise NotAdapted("the script takes arguments of its own")
    recipe.read()
    expect("last argument", [word for word in recipe.launch.arguments if "=" in word][-1:], [argument])
    expect(
        "trainer.experiment_name", recipe.read("trainer.experiment_name")["values"]["trainer.experiment_name"], "mine"
    )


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
    recipe = Recipe(backend, files, script, branch)
    unread = set(recipe.read()["unread"])
    trusts = recipe.given.get("data.trust_remote_code", "").lower() == "true"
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
    recipe = Recipe(backend, files, script, branch)
    default = Recipe(backend, files, script, "default")
    keys = sorted(key for key in default.given if not key.endswith("_files"))
    seen, common = recipe.read(*keys)["values"], default.read(*keys)["values"]
    on_device = ("trainer.device", "trainer.n_gpus_per_node", "trainer.test_freq")
    here, right = ({key: side[key] for key in keys if key not in on_device} for side in (seen, common))
    expect("common values", here, right)
    golden(f"recipe/{Path(script).stem}-{branch}", {"values": seen, "visible": recipe.launch.visible})
