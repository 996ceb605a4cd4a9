import re
import runpy

from support import ROOT


def test_the_patch_table_is_that_of_the_declarations():
    script = runpy.run_path(str(ROOT / "scripts/patch_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/patch_table.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "sitecustomize_example/README.md"]
    links = [
        (page.name, page.parent / (file or page.name), anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert len(links) > 10 and broken == []


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert len(pages) <= 8 and sum(len(page.read_text().split()) for page in pages) <= 12000
