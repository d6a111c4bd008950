"""docs/api.md against the public names."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_has_every_public_name_and_no_other():
    sections = (DOCS / "api.md").read_text().split("\n## ")[1:]
    listed = {x.partition("\n")[0]: set(re.findall(r"\*\*`(\w+)`\*\*", x)) for x in sections}
    public = runpy.run_path(str(DOCS / "write_api.py"))["sections"]()
    expected = {module: set(names) for module, names in public.items()}
    assert listed == expected, "run: python docs/write_api.py"
    assert {"Trainer", "load"} < listed["headrace"]
