import ast

from support import ROOT, python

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
    {"verification", "export", "callbacks", "attacks", "metrics", "testing"},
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
    assert users("tensorflow.python.") == users("tensorflow.lite.") == {"backend"}


def test_private_attributes_of_other_libraries_are_read_in_one_package():
    """A private name that this package does not define is another library's."""
    trees = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
    nodes = [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]
    defined = {getattr(n, "name", None) for _, n in nodes if not isinstance(n, ast.alias)}
    defined |= {n.id for _, n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    attributes = [(file, node) for file, node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for _, node in attributes if isinstance(node.ctx, ast.Store)}
    private = {
        file.parent.name
        for file, node in attributes
        if node.attr == "__internal__"
        or (
            node.attr[0] == "_"
            and node.attr[-1] != "_"
            and node.attr not in {*defined, "_replace", "_asdict", "_fields"}
        )
    }
    assert private == {"backend"}


def test_importing_and_loading_need_no_private_module():
    program = """
import builtins, sys, keras
real = builtins.__import__
def guarded(name, scope=None, *args, **kwargs):
    ours = (scope or {}).get("__name__", "").startswith("deel_style_lip")
    assert not (ours and name.startswith(("keras.src", "tensorflow.python"))), name
    return real(name, scope, *args, **kwargs)
builtins.__import__ = guarded
import deel_style_lip as lip
print(len([lip.load_model(path) for path in sys.argv[1:]]))
"""
    saved = [ROOT / "tests" / "saved" / "0.4" / name for name in ("layers.keras", "losses.keras")]
    assert python("-c", program, *saved).stdout.split()[-1] == "2"
