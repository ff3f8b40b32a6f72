"""The peers' own environments, which are installed into `.peers/` on first use."""

import subprocess
import venv
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent.parent / ".peers"
_PACKAGES = {
    "deel-lip": ["deel-lip==1.5.0", "tensorflow==2.15.1"],
    "torch": ["deel-torchlip==1.0.5", "orthogonium==0.0.4"],
}


def python_of(peer: str) -> Path:
    python, ready = _FOLDER / peer / "bin" / "python", _FOLDER / peer / "installed"
    if not ready.exists():
        venv.create(ready.parent, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *_PACKAGES[peer]], check=True)
        ready.touch()
    return python


def last_line(python: Path | str, *arguments: str) -> str:
    """Of what a program prints. If it fails, this one ends with its errors."""
    result = subprocess.run([python, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout.splitlines()[-1]
