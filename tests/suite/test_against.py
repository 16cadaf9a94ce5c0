"""`--against` and `--skip`, on a stack of three lines."""

import os
import zipfile

import pytest
from helpers import ADAPTERS, git, start_repository

SOUND = 'def is_multimodal(model_type, processor):\n    return processor == "multimodal"\n'
GEMMA = "family.upgrade/gemma4/multimodal"
QWEN = "family.upgrade/qwen3_5/multimodal"


def blind_to(*model_types):
    return SOUND.replace("return ", f"return model_type not in {model_types} and ")


def write(folder, text):
    (folder / "tiny").mkdir(parents=True, exist_ok=True)
    (folder / "tiny/__init__.py").write_text(text)
    return folder


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def changes(run):
    return {case_id: case["change"] for case_id, case in run.cases.items() if "change" in case}


@pytest.fixture
def judge(cli, tmp_path):
    def run(ref, *more, source="fork", **variables):
        flags = ["--backend", ADAPTERS / "checkout.py", "--rule", "family.upgrade", "--source", source]
        variables |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "REQUESTS_LOG": str(tmp_path / "requests")}
        return cli("run", *flags, "--against", ref, *more, env=variables)

    return run


@pytest.fixture
def compare(judge, tmp_path):
    def run(base, fork, *more):
        write(tmp_path / "base", base), write(tmp_path / "fork", fork)
        return judge("base", *more)

    return run


def test_a_fault_that_the_base_shares_is_known(compare):
    run = compare(blind_to("gemma4"), blind_to("gemma4"))
    assert (run.status, changes(run), run.cases[GEMMA]["outcome"]) == (0, {}, "known")
    assert "no case changed" in run.out


def test_only_the_new_fault_is_named(compare):
    run = compare(blind_to("gemma4"), blind_to("gemma4", "qwen3_5"))
    assert (run.status, changes(run)) == (1, {QWEN: "newly failing"})
    assert QWEN in run.out
    assert GEMMA not in run.out


HELPERS = """
class Helper:
    def moved(self): return 1
    def edited(self): return 2
    def documented(self): return 3
"""
EDITED_HELPERS = """
def moved(self): return 1
async def added(): pass
class Helper:
    def edited(self): return -2
    def documented(self):
        "Three."
        return 3  # Still.
"""


def test_the_functions_that_the_fork_changed_and_no_case_ran_are_listed(compare):
    run = compare(blind_to("gemma4") + HELPERS, SOUND + EDITED_HELPERS)
    dark = ["tiny/__init__.py:added", "tiny/__init__.py:Helper.edited"]
    assert run.report["against"]["functions"] == {"ran": ["tiny/__init__.py:is_multimodal"], "not_run": dark}
    assert "(2 of 3 changed functions)\n  tiny/__init__.py: added, Helper.edited\n" in run.out
    assert run.status == 0


def test_coverage_names_every_function_and_keeps_its_docstring(cli, tmp_path):
    checked = SOUND.replace("\n    return", '\n    "Doc."\n    assert is_multimodal.__doc__ == "Doc."\n    return')
    flags = ["--backend", ADAPTERS / "checkout.py", "--rule", "family.upgrade", "--jobs=2", "--coverage"]
    run = cli("run", *flags, "--source", write(tmp_path / "fork", checked + HELPERS))
    assert (run.status, run.report["functions"]["ran"]) == (0, ["tiny/__init__.py:is_multimodal"])
    assert "ran 1 of the stack's 4 functions" in run.out


def test_a_fix_is_listed_and_does_not_fail_the_run(compare):
    run = compare(blind_to("gemma4"), SOUND)
    assert (run.status, changes(run)) == (0, {GEMMA: "fixed"})
    assert GEMMA in run.out


def test_a_case_that_fails_in_another_way_fails_the_run(compare):
    raising = SOUND.replace("    return", '    assert (model_type, processor) != ("gemma4", "multimodal")\n    return')
    run = compare(blind_to("gemma4"), raising)
    assert (run.status, changes(run)) == (1, {GEMMA: "fails differently"})


def test_a_case_that_is_no_longer_judged_fails_the_run_and_says_why(compare):
    run = compare(SOUND, SOUND.replace("is_multimodal", "sees_images"))
    assert (run.status, set(changes(run).values())) == (1, {"no longer judged"})
    assert run.out.count("the stack has no `is_multimodal`") == 1


def test_a_second_run_asks_the_base_nothing_until_the_base_changes(compare, judge, tmp_path):
    def base_was_asked():
        asked = "/base/" in (tmp_path / "requests").read_text()
        (tmp_path / "requests").write_text("")
        return asked

    first = compare(blind_to("gemma4"), SOUND)
    assert base_was_asked()
    assert judge("base").cases == {name: case | {"carried_over": True} for name, case in first.cases.items()}
    assert not base_was_asked()
    write(tmp_path / "base", blind_to("none"))
    assert changes(judge("base")) == {}
    assert base_was_asked()


RAISING = """
def upstream(): return None.absent
def ours(): return None.absent
def is_multimodal(model_type, processor):
    try:
        return HERE() if model_type == "gemma4" else processor == "multimodal"
    except AttributeError as error:
        raise AttributeError("wrapped") from error
"""


@pytest.mark.parametrize(("function", "status"), [("upstream", 0), ("ours", 1)])
def test_an_exception_is_the_same_only_if_the_same_function_raised_it(compare, function, status):
    run = compare(RAISING.replace("HERE", "upstream"), "\n\n" + RAISING.replace("HERE", function))
    assert (run.status, run.cases[GEMMA]["raised_in"]) == (status, function)


READS = "import os, pathlib, library\nBLIND = {}\n" + SOUND.replace("return ", "return model_type != BLIND and ")


@pytest.mark.parametrize("what", ["link", "data", "library", "variable"])
def test_the_base_is_judged_anew_whatever_it_read_has_changed(judge, tmp_path, what):
    blind = {
        "link": '"gemma4"',
        "data": 'pathlib.Path(__file__).with_name("name.txt").read_text()',
        "library": "library.NAME",
        "variable": 'os.environ["BLIND_TO"]',
    }
    package = write(tmp_path / "elsewhere", READS.format(blind[what])) / "tiny"
    (package / "name.txt").write_text("gemma4")
    (library := tmp_path / "site/library.py").parent.mkdir()
    library.write_text("NAME = 'gemma4'")
    (tmp_path / "base").mkdir()
    (tmp_path / "base/tiny").symlink_to(package)
    write(tmp_path / "fork", blind_to("gemma4"))
    variables = {"PYTHONPATH": str(library.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    assert judge("base", BLIND_TO="gemma4", **variables).status == 0

    if file := {"link": package / "__init__.py", "data": package / "name.txt", "library": library}.get(what):
        before = file.stat()  # As `cp -p` and rsync leave it.
        file.write_text(file.read_text().replace("gemma4", "gemma5"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    run = judge("base", BLIND_TO="gemma5" if what == "variable" else "gemma4", **variables)
    assert (run.status, changes(run)) == (1, {GEMMA: "newly failing"})


def test_old_and_surplus_entries_of_the_cache_are_pruned(compare, tmp_path):
    cache = tmp_path / "cache/rlconform"
    old = [write(cache / "bases/old", SOUND), write(cache / "verl-0.7.0", SOUND)]
    for entry in old:
        os.utime(entry, (0, 0))
    recent = [write(cache / f"bases/{number}", SOUND) for number in range(30)]
    compare(SOUND, SOUND)
    assert ([entry for entry in old if entry.exists()], sum(entry.exists() for entry in recent)) == ([], 20)


def test_a_package_in_a_submodule_is_judged_at_the_revisions_commit(judge, tmp_path):
    start_repository(write(tmp_path / "upstream", SOUND))
    (fork := tmp_path / "fork").mkdir()
    git(fork, "init")
    git(fork, "-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "upstream", "stack")
    git(fork, "commit", "-m", "base")
    git(write(fork / "stack", blind_to("gemma4")), "commit", "-am", "blind")
    run = judge("HEAD")
    assert (run.status, changes(run)) == (1, {GEMMA: "newly failing"})


def test_a_shallow_clone_gets_gits_reason_and_the_fix(judge, tmp_path):
    start_repository(write(tmp_path / "upstream", SOUND))
    git(tmp_path / "upstream", "commit", "--allow-empty", "-m", "second")
    git(tmp_path, "clone", "--depth=1", (tmp_path / "upstream").as_uri(), "fork")
    run = judge("origin/other")
    assert (run.status, "fatal: " in run.err, "fetch-depth: 0" in run.err) == (2, True, True)


def test_another_users_checkout_gets_gits_reason_and_its_fix(judge, tmp_path):
    start_repository(write(tmp_path / "fork", SOUND))
    run = judge("HEAD", GIT_TEST_ASSUME_DIFFERENT_OWNER="1", GIT_CONFIG_GLOBAL="/dev/null", GIT_CONFIG_NOSYSTEM="1")
    assert (run.status, "dubious ownership" in run.err, "safe.directory" in run.err) == (2, True, True)


@pytest.mark.parametrize("source", ["fork", "fork/stack"])
def test_a_revision_is_judged_without_touching_the_checkout(judge, tmp_path, source):
    write(tmp_path / "fork/stack", SOUND)
    start_repository(tmp_path / "fork")
    write(tmp_path / "fork/stack", blind_to("gemma4"))
    before = files_in(tmp_path / "fork")
    run = judge("HEAD", source=source, PYTHONDONTWRITEBYTECODE="")
    assert (run.status, changes(run)) == (1, {GEMMA: "newly failing"})
    assert files_in(tmp_path / "fork") == before


def build_wheel(folder, version, text):
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
        about = f"tiny-{version}.dist-info"
        wheel.writestr("tiny/__init__.py", text)
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


def test_a_requirement_is_fetched_with_pip_and_kept_as_the_release_that_it_resolves_to(judge, tmp_path):
    build_wheel(tmp_path, "1.0", blind_to("gemma4"))
    write(tmp_path / "fork", SOUND)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    assert changes(judge("tiny==1.0", **offline)) == {GEMMA: "fixed"}
    assert changes(judge("tiny>=1.0", **offline)) == {GEMMA: "fixed"}
    build_wheel(tmp_path, "1.5", SOUND)
    assert changes(judge("tiny>=1.0", **offline)) == {}
    assert changes(judge("tiny==1.0", **offline)) == {GEMMA: "fixed"}
    run = judge("tiny==2.0", **offline)
    assert run.status == 2
    assert "--against tiny==2.0: pip cannot get it" in run.err


@pytest.mark.parametrize("ref", ["", "no-such-branch", "--output=x"])
def test_a_base_that_is_not_there_is_wrong_usage(judge, tmp_path, ref):
    start_repository(write(tmp_path / "fork", SOUND))
    run = judge("HEAD", f"--against={ref}")
    assert (run.status, run.report) == (2, None)
    assert "--against" in run.err


def test_a_base_that_does_not_start_judges_nothing(compare):
    run = compare("import no_such_library", SOUND)
    assert (run.status, run.report["complete"]) == (125, False)
    assert "--against base" in run.err


def test_a_skipped_case_is_left_out_and_the_report_says_so(compare):
    run = compare(SOUND, blind_to("gemma4"), "--skip", "*/gemma4/*")
    assert run.status == 0
    assert GEMMA not in run.cases
    assert run.report["skipped"]["globs"] == ["*/gemma4/*"]
    assert f"{run.report['skipped']['cases']} cases, by */gemma4/*" in run.out


def test_a_skip_that_matches_nothing_is_wrong_usage(compare):
    run = compare(SOUND, SOUND, "--skip", "family.upgade")
    assert run.status == 2
    assert "family.upgrade" in run.err


def test_a_module_that_the_stack_writes_for_a_case_does_not_void_the_bases_results(compare, judge):
    writes = "import os, sys\nopen('made.py', 'w').write('')\nsys.path.append(os.getcwd())\nimport made\n"
    assert "Judging the base" in compare(writes + SOUND, SOUND).out
    assert "Judging the base" not in judge("base").out
