"""Write a log of prompts from the built-in requests, in place of a user's chat log. None is in chat_prompts.txt."""

import json
import random
from pathlib import Path

import click

from mqa_core.data.chat_requests import generate_requests


@click.command(help=__doc__)
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--count", default=1000)
def main(path: Path, count: int) -> None:
    rows = ({"messages": [{"role": "user", "content": text}]} for text in generate_requests(count, random.Random(0)))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
