import os
from pathlib import Path

import pytest

from tests.manual.pages import PAGES, anchors, links
from tests.support.programs import ROOT


def targets(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in links(page):
        path, _, anchor = link.partition("#")
        if "://" not in link:
            yield (os.path.normpath(Path(page).parent / path) if path else page), anchor


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in targets(page):
        assert (ROOT / file).exists()
        assert not anchor or anchor in anchors(file), file


def test_the_readme_leads_to_every_page():
    reached = ["README.md"]
    for page in reached:
        reached += {file for file, _ in targets(page) if file in PAGES and file not in reached}
    assert sorted(reached) == sorted(PAGES)
