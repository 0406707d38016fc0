from pathlib import Path

HERE = Path(__file__).parent
FROZEN = HERE / "0.1.0"
