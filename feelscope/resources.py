"""Where the shipped protocols, stories and prompts live."""

from pathlib import Path

DATA = Path(__file__).parent / "data"
