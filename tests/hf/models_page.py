"""The tables of docs/models.md. `python -m tests.hf.models_page` walks all families and rewrites one of them."""

import re
from pathlib import Path

import transformers
from packaging.version import Version

from tests.hf.families import ALL_FAMILIES
from tests.hf.walk import EXACT, outcomes_of

PAGE = Path(__file__).parents[2] / "docs/models.md"
NOT_TESTED = "not tested"
HEADER = "| Padded | Packed | Sequence parallel | Cause | Families |\n|---|---|---|---|---|\n"
CAUSES = {
    "recurrent|convolution": "recurrent or convolution layers",
    "compressed keys": "attention over compressed keys",
    "two rounds": "an indexer that selects in two rounds, from keys rounded to 4 bits",
    "top-k helpers": "an indexer from before transformers' top-k helpers",
    "encoder-decoder": "an encoder, or half of an encoder-decoder",
    "bidirectional": "a bidirectional mask",
    "attention mask": "computes with its mask",
    "position_ids|keyword arguments": "no way for positions to reach attention",
    "attention interface": "does not use the attention interface",
    "position_bias": "a bias on the scores",
    "loss": "a loss of its own",
}


def row_of(outcomes):
    """A family's three verdicts, and the cause of its first refusal."""
    if outcomes is None:
        return NOT_TESTED, NOT_TESTED, NOT_TESTED, "no tiny model that runs on text"
    refusal = next((outcome for outcome in outcomes.values() if outcome != EXACT), "")
    cause = next((cause for pattern, cause in CAUSES.items() if re.search(pattern, refusal)), refusal)
    return *(EXACT if outcome == EXACT else "refused" for outcome in outcomes.values()), cause


def listed_rows():
    """What the page says of each family on the installed transformers; on an unlisted version, of the newest."""
    _, (_, newest), *older = _sections()
    return newest | next((rows for version, rows in older if version.release[:2] == _installed().release[:2]), {})


def _installed():
    return Version(transformers.__version__)


def _sections():
    """The introduction, then each table's version and rows."""
    introduction, *tables = PAGE.read_text().split("\n## transformers ")
    return introduction, *((Version(re.match(r"[\d.]+", table)[0]), _parsed(table)) for table in tables)


def _parsed(table):
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.split(HEADER)[1].splitlines()]
    return {family: tuple(cells[:-1]) for cells in lines if cells for family in cells[-1].split(", ")}


def _table(title, rows):
    lines = [
        f"| {' | '.join(row)} | {', '.join(sorted(family for family in rows if rows[family] == row))} |\n"
        for row in sorted(set(rows.values()), key=lambda row: (NOT_TESTED in row, row))
    ]
    return f"\n## transformers {title}\n\n{HEADER}{''.join(lines)}"


def rewrite():
    """A version older than the first table's gets a table of what differs."""
    rows = {family: row_of(outcomes) for family, outcomes in outcomes_of(ALL_FAMILIES).items()}
    introduction, *tables = _sections()
    if not tables or _installed() >= tables[0][0]:
        tables[:1] = [(_installed(), rows)]
    else:
        newest = tables[0][1]
        tables[1:] = [(_installed(), {family: row for family, row in rows.items() if newest.get(family) != row})]
    titles = [f"{version}, where it differs" if index else version for index, (version, _) in enumerate(tables)]
    PAGE.write_text(introduction + "".join(map(_table, titles, (rows for _, rows in tables))))


if __name__ == "__main__":
    rewrite()
