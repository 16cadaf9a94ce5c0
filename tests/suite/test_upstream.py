"""`--against auto`, on a stack of a few files and an upstream of a few commits."""

import shutil

import pytest
from helpers import ADAPTERS, git, start_repository

SOUND = 'def is_multimodal(model_type, processor):\n    return processor == "multimodal"\n'
FILES = 6


def commit(repository, files):
    for name, text in files.items():
        (repository / name).write_text(text)
    git(repository, "add", "-A")
    git(repository, "commit", "-m", "edit")
    return git(repository, "rev-parse", "HEAD").strip()


@pytest.fixture
def upstream(tmp_path):
    """Its folder, and its commits. Each adds to one more file."""
    (folder := tmp_path / "upstream").joinpath("tiny").mkdir(parents=True)
    (folder / "tiny/__init__.py").write_text(SOUND)
    start_repository(folder)
    return folder, [commit(folder, {f"tiny/part{number}.py": f"N = {number}\n"}) for number in range(FILES)]


@pytest.fixture
def judge(cli, tmp_path):
    def run(*more, against="auto"):
        flags = ["--backend", ADAPTERS / "checkout.py", "--rule", "family.upgrade", "--source", "fork"]
        variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "REQUESTS_LOG": str(tmp_path / "requests")}
        return cli("run", *flags, "--against", against, *more, env=variables)

    return run


def copy_at(upstream, revision, folder):
    git(upstream, "clone", ".", folder)
    git(folder, "checkout", revision)
    return folder


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_a_vendored_copy_gets_the_nearest_commit(judge, upstream, tmp_path, line_ending):
    folder, commits = upstream
    copy = copy_at(folder, commits[2], tmp_path / "fork/third_party")
    shutil.rmtree(copy / ".git")
    (copy / "tiny/__init__.py").write_text(SOUND.replace("return ", "return model_type != 'gemma4' and "))
    for file in copy.glob("tiny/*.py"):
        file.write_text(file.read_text(), newline=line_ending)
    start_repository(tmp_path / "fork")
    run = judge("--upstream", folder)
    assert (run.status, run.report["against"]["commit"]) == (1, commits[2])
    assert f"{commits[2][:9]}, the nearest upstream commit: 1 of the package's 4 files differ" in run.out


def test_a_fork_with_history_gets_its_merge_base_and_a_pull_request_is_not_upstreams(judge, upstream, tmp_path):
    folder, commits = upstream
    fork = copy_at(folder, commits[1], tmp_path / "fork")
    commit(fork, {f"tiny/part{number}.py": f"N = {number}\n" for number in (2, 3)})  # As if picked from upstream.
    git(fork, "push", folder, "HEAD:refs/pull/1/head")
    against = judge("--upstream", folder).report["against"]
    assert (against["commit"], against["found_as"]) == (commits[1], "the merge base")


def test_a_copy_of_a_release_gets_the_commit_on_its_branch(judge, upstream, tmp_path):
    folder, commits = upstream
    git(folder, "checkout", "--detach", commits[1])
    release = commit(folder, {"tiny/part0.py": "N = -1\n"})
    git(folder, "tag", "v1")
    shutil.copytree(folder / "tiny", tmp_path / "fork/tiny")
    git(folder, "checkout", "-")
    assert judge("--upstream", folder).report["against"]["commit"] == release


def test_an_address_is_cloned_once_and_then_serves_without_it(judge, upstream, tmp_path):
    folder, commits = upstream
    shutil.copytree(folder / "tiny", tmp_path / "fork/tiny")
    for _ in range(2):
        run = judge("--upstream", folder.as_uri())
        assert (run.status, run.report["against"]["commit"]) == (0, commits[-1])
        shutil.rmtree(folder, ignore_errors=True)
    gone = judge("--upstream", (tmp_path / "gone").as_uri())
    assert (gone.status, "--upstream FOLDER" in gone.err) == (2, True)


def test_a_named_base_that_is_far_off_gets_a_warning(judge, upstream, tmp_path):
    folder, commits = upstream
    copy_at(folder, commits[-1], tmp_path / "fork")
    far, near = (judge(against=revision) for revision in (commits[0], commits[-2]))
    assert ("is far off: 5 of the package's 7 files differ" in far.out, "far off" in near.out) == (True, False)
    assert near.report["against"]["commit"] == commits[-2]


def test_a_stack_without_a_public_repository_is_asked_for_one(judge, upstream, tmp_path):
    shutil.copytree(upstream[0] / "tiny", tmp_path / "fork/tiny")
    run = judge()
    assert (run.status, "--upstream" in run.err) == (2, True)
