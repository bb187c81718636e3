import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_link_between_pages_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings], (page, anchor)
