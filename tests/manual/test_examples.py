"""Every block of the manual is run, loaded or printed, or `plan.py` says why not."""

import json

import pytest

from slotwise import Job
from slotwise.config.loading import Sources, load
from tests.manual.pages import PAGES, blocks
from tests.manual.plan import ELSEWHERE, WALKS, Walk
from tests.manual.reader import RUNNABLE, follow, furnish, typed
from tests.support.programs import ROOT, require

BLOCKS = [block for page in PAGES for block in blocks(page)]
HERE = [
    block
    for block in BLOCKS
    if not any(page == block.page and words in block.text for page, words in ELSEWHERE)
]
OUTPUT = ("text", "json")


def written_in(*languages, page=None):
    return [block for block in HERE if block.language in languages and page in (None, block.page)]


FOLLOWED = sorted({block.page for block in written_in(*RUNNABLE, *OUTPUT)})


def walk_of(page):
    walk = WALKS.get(page, Walk())
    return pytest.param(page, walk, id=page, marks=[pytest.mark.slow] if walk.slow else [])


def keys(value):
    return {key: keys(inner) for key, inner in value.items()} if isinstance(value, dict) else None


def test_no_block_goes_unchecked():
    assert [str(block) for block in HERE if block.language not in (*RUNNABLE, *OUTPUT, "toml")] == []
    assert WALKS.keys() <= set(FOLLOWED)


@pytest.mark.parametrize(("page", "words"), ELSEWHERE)
def test_an_exemption_is_for_one_block_and_names_a_real_test(page, words):
    assert len([block for block in blocks(page) if words in block.text]) == 1
    if test := ELSEWHERE[page, words][1]:
        file, name = test.split("::")
        assert f"def {name}" in (ROOT / file).read_text()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("page", "walk"), [walk_of(page) for page in FOLLOWED])
def test_a_page_works_as_written(page, walk, tmp_path):
    steps = [typed(block) for block in written_in(*RUNNABLE, page=page)]
    script = "\n".join([walk.before, *steps, walk.after])
    for program in ("curl", "git", "jq"):
        if f"{program} " in script:
            require(program)
    printed = follow(script, tmp_path)

    assert [words for words in walk.prints if words not in printed] == []
    replies = [keys(json.loads(line)) for line in printed.splitlines() if line.startswith('{"')]
    for block in written_in("text", page=page):
        assert block.text in printed
    for block in written_in("json", page=page):
        assert keys(json.loads(block.text)) in replies


@pytest.mark.parametrize("block", written_in("toml"), ids=str)
def test_a_configuration_loads(block, tmp_path):
    furnish(tmp_path)
    (file := tmp_path / "slotwise.toml").write_text(block.text)
    assert load(Sources(file=file, environ={})) != load(Sources(environ={}))


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if block.language == "yaml" and "ops:" in block.text], ids=str
)
async def test_a_job_is_valid_without_a_warning(block, tmp_path):
    (file := tmp_path / "job.yaml").write_text(block.text)
    async with Job(file) as job:
        assert job.warnings == []
