"""Figures go into the docs between marker comments, so that one command keeps them current."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def publish(page, name, text):
    path, opening, closing = ROOT / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = path.read_text(encoding="utf-8").split(opening)
    path.write_text(f"{before}{opening}\n{text}\n{closing}{rest.split(closing)[1]}", encoding="utf-8")
