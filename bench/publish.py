"""`python -m bench.publish` puts the tables of the last run into `docs/performance.md`."""

import re

from bench.harness import RESULTS, ROOT

PAGE = ROOT / "docs" / "performance.md"
_TABLE = re.compile(r"(<!-- suites: ([\w ]+) -->\n\n(?:\|.*\n){2})(?:\|.*\n)*")


def _rows(suite: str) -> list[str]:
    lines = (RESULTS / f"{suite}.md").read_text().splitlines(keepends=True)
    return [line for line in lines if line.startswith("|")][2:]


def _filled(table: re.Match[str]) -> str:
    return table[1] + "".join(row for suite in table[2].split() for row in _rows(suite))


if __name__ == "__main__":
    PAGE.write_text(_TABLE.sub(_filled, PAGE.read_text()))
