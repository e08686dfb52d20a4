"""Imports point one way, and every folder can be taken in at a glance."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "jaxrl_offline"
LAYERS = """
    errors user_code descriptions pytree settings platforms draws progress signals data networks policies provenance
    tabular causal learners trials runs envs training ope improvement deploy comparison report api cli
    __main__
""".split()  # noqa: SIM905
"""Each may import only from those before it."""
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported_by(source):
    """The package's modules that some source imports when it runs, also inside functions."""
    found, nodes = set(), [ast.parse(source)]
    while nodes:
        match node := nodes.pop():
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                continue
            case ast.Import():
                found |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                assert not node.level, "Imports are absolute."
                parts = [f"{node.module}.{alias.name}" for alias in node.names]
                found |= {part if part in MODULES else node.module for part in parts}
        nodes += ast.iter_child_nodes(node)
    return found & MODULES.keys()


IMPORTS = {name: imported_by(path.read_bytes()) for name, path in MODULES.items()}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_an_import_is_found_wherever_it_stands():
    source = "import jaxrl_offline.api\ndef f():\n    from jaxrl_offline.runs import run, other"
    assert imported_by(source) == {"jaxrl_offline.api", "jaxrl_offline.runs.run", "jaxrl_offline.runs"}


def test_imports_point_one_way():
    assert [(name, other) for name in IMPORTS for other in IMPORTS[name] if layer(other) > layer(name)] == []


def test_no_modules_import_each_other():
    assert set(TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()


@pytest.mark.parametrize(
    "folder", sorted({path.parent for path in MODULES.values()} - {PACKAGE / "learners"}), ids=lambda path: path.name
)
def test_a_folder_holds_at_most_15_modules(folder):
    assert len([path for path in folder.glob("*.py") if not path.name.startswith("__")]) <= 15
