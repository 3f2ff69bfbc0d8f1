import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mqa_core import InputError
from mqa_distill import distill
from mqa_eval import evaluate

MARKUP = "<script>document.title='ran'<\\script><b id=x>$\\frac$"


class ParsedPage(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def page(teacher, student, text):
    trained = distill(teacher=teacher, student=student, data=text, steps=2, seq_len=16, output=MARKUP).output
    Path("text.txt").write_text(MARKUP * 20)
    evaluate(
        teacher=teacher,
        student=trained,
        data="text.txt",
        speed=True,
        speed_context=16,
        quote_text=True,
        html="report.html",
    )
    return Path("report.html")


def check_page(html):
    elements = ParsedPage(html)
    assert MARKUP in elements.text and not {"script", "b", "link"} & {tag for tag, _ in elements.tags}
    sources = [attributes["src"] for _, attributes in elements.tags if "src" in attributes]
    assert len(sources) == 6 and all(source.startswith("data:image/svg") for source in sources)


def test_the_page_is_self_contained_and_text_stays_text(page):
    check_page(page.read_text())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_reads_the_same_page(page, tmp_path):
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    argv = [
        "chromium",
        "--headless",
        *["--no-sandbox"] * (os.geteuid() == 0),
        *offline,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
    ]
    check_page(subprocess.run([*argv, page.resolve().as_uri()], capture_output=True, text=True, timeout=60).stdout)


def test_only_a_report_is_ever_replaced(page, teacher):
    with pytest.raises(InputError, match="--overwrite"):
        evaluate(teacher=teacher, html=page)
    with pytest.raises(InputError, match="did not write"):
        evaluate(teacher=teacher, html="text.txt", overwrite=True)
    Path(".report.html.99999999.partial").write_text("left by a killed run")
    evaluate(teacher=teacher, data="text.txt", html=page, overwrite=True)
    assert not list(Path().glob(".*.partial"))
    assert "Training curve" not in page.read_text()
