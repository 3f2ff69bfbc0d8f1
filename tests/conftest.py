import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers

from helpers.models import build_llama, save_model
from helpers.text import generate_documents, write_documents
from mqa_convert import convert
from mqa_core.runtime import cpu_tuning

transformers.utils.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    # A real model takes as long as all other tests together, so it must not start late.
    items.sort(key=lambda item: not item.get_closest_marker("download"))


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    # Tests run two at a time, and tiny models only lose time to threads.
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if request.path.name not in ("test_runtime.py", "test_real_model.py"):
        # It leaves the products of tiny models alone, but slows every operator.
        monkeypatch.setattr(cpu_tuning, "_OneDnnMode", nullcontext)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("text") / "train.jsonl", generate_documents(300))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_model(build_llama(), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def student(teacher):
    return convert(model=teacher, kv_heads=2, method="mean", output=teacher.with_name("tiny-kv2")).output


@pytest.fixture
def source(teacher, tmp_path):
    """A copy of the teacher that a test may modify."""
    return shutil.copytree(teacher, tmp_path / "source")
