"""Rewrite the table in docs/reference/patches.md from the patches' declarations."""

from pathlib import Path

from vlm_tp_patch.integration.catalog import PATCHES

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/patches.md"
MARK = "<!-- scripts/patch_table.py writes the rest -->\n"


def page() -> str:
    rows = [("Patch", "What is wrong in stock", "The patch", "Needed if"), ("---",) * 4]
    rows += [(f"`{patch.name}`", patch.fault, patch.remedy, patch.needed_if) for patch in PATCHES]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
