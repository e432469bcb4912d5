"""The experiments of docs/study.md. They train with the scripts in examples/, which is no package."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
