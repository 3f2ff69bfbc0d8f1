"""Hub failures, with the hub client or server replaced."""

import itertools
import os
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import huggingface_hub
import pytest
import torch
from click.testing import CliRunner
from huggingface_hub.errors import LocalEntryNotFoundError

from helpers.models import have_same_weights, load_model, save_model
from helpers.processes import build_argv, format_flags
from mqa_convert.cli import main
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.modeling import loading


@pytest.fixture
def snapshot(source, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: source / "config.json")
    return source


def fail_downloads(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_error)
    return CliRunner().invoke(main, format_flags(model="owner/model", kv_heads=2, method="mean"))


def test_cached_model_loads_offline_without_its_readme(snapshot, student, monkeypatch):
    result = fail_downloads(monkeypatch, LocalEntryNotFoundError("README.md is missing"))
    assert result.exit_code == 0 and have_same_weights("model-kv2", student)


def test_uncached_weights_are_an_error_offline(snapshot, monkeypatch):
    (snapshot / "model.safetensors").unlink()
    result = fail_downloads(monkeypatch, LocalEntryNotFoundError("model.safetensors is missing"))
    assert result.exit_code == 2 and "not cached in full" in result.stderr


@pytest.mark.usefixtures("snapshot")
@pytest.mark.parametrize("error", [RuntimeError("CAS service error"), Exception("peer closed\nconnection")])
def test_broken_download_ends_in_one_message(monkeypatch, error):
    result = fail_downloads(monkeypatch, error)
    assert (
        result.exit_code == 1
        and result.stderr.startswith("Error: Downloading owner/model")
        and result.stderr.count("\n") == 1
    )


def test_only_the_preferred_weight_format_is_downloaded(teacher, tmp_path, monkeypatch):
    remote, local = save_model(load_model(teacher), tmp_path / "remote", max_shard_size="90KB"), tmp_path / "commit"
    (remote / "pytorch_model.bin").write_text("unused")
    local.mkdir()

    def download_matches(*_, allow_patterns, **__):
        for path in itertools.chain(*map(remote.glob, allow_patterns)):
            shutil.copy(path, local)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: shutil.copy(remote / "config.json", local))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_matches)
    assert len(resolve_model_source("owner/model").weight_paths) > 1 and have_same_weights(local, teacher)
    assert not (local / "pytorch_model.bin").exists()


def test_loading_requests_no_kernels_from_the_hub(teacher):
    model = loading.load_model(resolve_model_source(teacher), torch.device("cpu"), torch.float32)
    assert load_model(teacher).use_kernels and not model.use_kernels


def test_a_timeout_of_decades_still_reaches_the_hub(tmp_path):
    class MissingRepositoryHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), MissingRepositoryHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        argv = build_argv("convert", model="owner/model", dry_run=True)
        result = subprocess.run(argv, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 2 and "Check the spelling" in result.stderr, result.stderr
