"""Rewrite the tables of measurements in the README and docs from benchmarks/results.yaml, and the engine limits."""

import re
from pathlib import Path

import yaml
from tabulate import tabulate

from mqa_convert.serving_limits import ENGINE_LIMITS

ROOT = Path(__file__).parents[1]
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end table -->)", re.DOTALL)


def render_documents() -> dict[Path, str]:
    """Return the content of each document with its tables regenerated."""
    tables = yaml.safe_load((ROOT / "benchmarks/results.yaml").read_text(encoding="utf-8"))["tables"]
    limits = [[", ".join(f"`{name}`" for name in item.model_types), *item[1:3]] for item in ENGINE_LIMITS]
    tables["engine_limits"] = {"columns": ["Output class", "Engine", "It"], "rows": limits}

    def render_table(match: re.Match[str]) -> str:
        table = tables[match[2]]
        source = tables[table.get("rows_from", match[2])]
        rows = [dict(zip(source["columns"], row, strict=True)) for row in source["rows"]]
        cells = [[row[column] for column in table["columns"]] for row in rows]
        return f"{match[1]}{tabulate(cells, table['columns'], 'github', disable_numparse=True)}\n{match[3]}"

    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return {path: _TABLE.sub(render_table, path.read_text(encoding="utf-8")) for path in paths}


if __name__ == "__main__":
    for path, content in render_documents().items():
        path.write_text(content, encoding="utf-8")
