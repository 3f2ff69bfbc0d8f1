from pathlib import Path

import pytest

from mqa_convert.cli import main as convert_command
from mqa_distill.cli import main as distill_command
from mqa_eval.cli import main as eval_command

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", [convert_command, distill_command, eval_command], ids=lambda command: command.name)
def test_every_option_is_in_the_manual(command):
    manual = (ROOT / "docs/options.md").read_text()
    assert [option.opts[0] for option in command.params if f"`{option.opts[0]}" not in manual] == []


def test_tables_match_the_results_file():
    from render_tables import render_documents

    assert [path.name for path, content in render_documents().items() if content != path.read_text()] == []
