import re
import runpy

from support import ROOT


def test_the_patch_table_is_that_of_the_declarations():
    script = runpy.run_path(str(ROOT / "scripts/patch_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/patch_table.py"


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "sitecustomize_example/README.md"]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert len(links) > 10 and [link for link in links if not link.exists()] == []
