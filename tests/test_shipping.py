"""What a user gets is whole: the package declares what it imports, and the manual's links lead somewhere."""

import ast
import json
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def distribution(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0].lower())


def imported_packages():
    nodes = [node for path in ROOT.glob("akvjax/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    return {module.partition(".")[0] for module in modules} - {"akvjax", *sys.stdlib_module_names}


def prose(path):
    """A page's or a notebook's Markdown, less its blocks of code."""
    text = path.read_text()
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as a path and an anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if not re.match(r"\w+:", target)]
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in parts]


def test_every_imported_package_is_a_dependency():
    declared, providers = set(map(distribution, PROJECT["dependencies"])), packages_distributions()
    imported = imported_packages()
    assert {"jax", "orbax"} <= imported
    assert not {name for name in imported if declared.isdisjoint(map(distribution, providers.get(name, ())))}


def test_every_extra_that_the_manual_or_ci_installs_exists():
    text = "".join(path.read_text() for path in [*PAGES, *ROOT.glob(".ci/*")])
    named = {name for extras in re.findall(r'"(?:\.|akvjax)\[([\w,]+)\]', text) for name in extras.split(",")}
    assert {"cuda", "tpu"} <= named <= PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert set(ROOT.resolve().glob("docs/*.md")) <= linked
