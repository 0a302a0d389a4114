"""Imports point one way, as docs/architecture.md lays out."""

import ast
import graphlib
from pathlib import Path

import kerasops

PACKAGE = Path(kerasops.__file__).parent
# A part may import itself and those after it.
PARTS = [
    *("__main__", "models", "layers", "losses", "metrics", "modes"),
    *("ops", "ops.common", "backends", "native", "settings"),
]


def part_of(module):
    return max((part for part in PARTS if f"{module}.".startswith(f"{part}.")), key=len)


def read_imports():
    """From each module's name below `kerasops` to the modules of ours that it imports."""
    files = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py" and "custom_ops" not in path.parts
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith("kerasops."):
                        name = name.removeprefix("kerasops.")
                        imports[module].add(name if name in files else name.rpartition(".")[0])
    return imports


def test_imports_point_down_and_form_no_cycle():
    imports = read_imports()
    assert "ops.cross_entropy" in imports["losses.cross_entropy"]
    upward = [
        (module, other)
        for module, others in imports.items()
        for other in others
        if PARTS.index(part_of(other)) < PARTS.index(part_of(module))
    ]
    assert upward == []
    graphlib.TopologicalSorter(imports).prepare()
