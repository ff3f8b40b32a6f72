import ast

from support import ROOT

# A module imports only from rows above its own.
ROWS = [
    {"user_io"},
    {"backend"},
    {"linalg", "data"},
    {"core"},
    {"program"},
    {"losses", "constraints", "regularizers"},
    {"layers"},
    {"certificates", "activations", "initializers"},
    {"export", "callbacks", "attacks", "metrics", "testing"},
    {"training"},
    {"dro", "model", "models", "transport"},
    {"recipes", "report"},
    {"__init__"},
]
ROW_OF = {name: index for index, row in enumerate(ROWS) for name in row}
PACKAGE = ROOT / "deel_style_lip"


def imports():
    """Each part of the package, with each dotted name that it imports."""
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


def test_imports_go_upward():
    for part, name in imports():
        if name.startswith("deel_style_lip.") and (target := name.split(".")[1]) != part:
            assert ROW_OF[target] < ROW_OF[part], f"{part} imports {target}"


def test_backends_and_keras_internals_stay_in_their_files():
    def users(prefix):
        return {part for part, name in imports() if f"{name}.".startswith(prefix)}

    assert users("tensorflow.") == {"backend", "data", "export"}
    assert users("jax.") == {"backend"}
    assert users("keras.src.") == {"backend"}
