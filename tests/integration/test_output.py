"""No output, and no file of the user, is lost."""

import errno
import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.models import have_same_weights, load_model, save_model
from helpers.processes import build_argv
from mqa_convert import convert
from mqa_core import InputError, RunError
from mqa_core.storage.manifest import write_manifest
from mqa_core.storage.workspace import Workspace
from mqa_distill import distill


def convert_mean(model, kv_heads=2, **options):
    return convert(model=model, kv_heads=kv_heads, method="mean", **options).output


def read_kv_heads(directory):
    return load_model(Path(directory).absolute()).config.num_key_value_heads


def test_only_an_output_of_this_tool_is_replaced_and_only_with_overwrite(teacher):
    convert_mean(teacher, output="out")
    with pytest.raises(InputError, match="--overwrite"):
        convert_mean(teacher, 3, output="out")
    assert read_kv_heads(convert_mean(teacher, 3, output="out", overwrite=True)) == 3
    Path("out/mqa_recipe.yaml").unlink()
    with pytest.raises(InputError, match="did not write"):
        convert_mean(teacher, output="out", overwrite=True)


@pytest.mark.parametrize("output", ["outer/inner", "outer", "link", "outer/../outer/inner/", "outer/inner/new", "."])
def test_an_input_is_never_replaced(teacher, text, output):
    convert_mean(teacher, output="outer")
    inner = convert_mean(teacher, output="outer/inner")
    Path("link").symlink_to(inner)
    with pytest.raises(InputError, match="Choose another --output"):
        convert_mean(inner, 1, output=output, overwrite=True)
    with pytest.raises(InputError, match="Choose another --output"):
        distill(teacher=teacher, student=inner, data=text, steps=1, output=output, overwrite=True)
    assert read_kv_heads(inner) == 2


def test_text_inside_the_output_is_not_replaced(teacher, text):
    shutil.copy(text, convert_mean(teacher, output="out"))
    with pytest.raises(InputError, match="contains"):
        convert(model=teacher, kv_heads=2, data="*/*.jsonl", output="out", overwrite=True)


def test_two_runs_cannot_share_an_output(teacher):
    with Workspace.from_output(Path("out")).lock(Path("out")):
        second = subprocess.run(
            build_argv("convert", model=teacher, kv_heads=2, method="mean", output="out"), capture_output=True
        )
    assert second.returncode == 2 and b"Another run" in second.stderr


KILL_AT_NTH_OPERATION = """
import os, sys
from mqa_convert import convert
remaining = int(sys.argv[2])
def count_operation(event, arguments):
    global remaining
    if event in ("os.rename", "os.mkdir", "shutil.rmtree", "shutil.copyfile") and ".partial" in str(arguments):
        remaining -= 1
        if not remaining:
            os.kill(os.getpid(), 9)
sys.addaudithook(count_operation)
convert(model=sys.argv[1], kv_heads=3, method="mean", output="out", overwrite=True)
"""


def test_a_kill_at_any_point_leaves_a_whole_output(teacher, tmp_path):
    seen = set()
    for point in range(1, 100):
        convert_mean(teacher, output="out", overwrite=True)
        assert [path.name for path in tmp_path.iterdir()] == ["out"]
        status = subprocess.run([sys.executable, "-c", KILL_AT_NTH_OPERATION, teacher, str(point)]).returncode
        if not status:
            break
        assert status == -signal.SIGKILL
        seen.add(read_kv_heads("out"))
    assert seen == {2, 3} and not status


@pytest.mark.parametrize("name", ["mean", "fit", "distill"])
def test_full_disk_keeps_the_previous_output(teacher, student, text, name):
    convert_mean(teacher, 3, output="out")
    shared = {"output": "out", "overwrite": True, "data": text}
    argv = build_argv("convert", model=teacher, kv_heads=2, method=name, tokens=1024, **shared)
    if name == "distill":
        argv = build_argv("distill", teacher=teacher, student=student, steps=4, **shared)
    limit = (40000, 40000)
    result = subprocess.run(
        argv, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit), capture_output=True, text=True
    )
    assert result.returncode == 1 and "too large" in result.stderr and "Traceback" not in result.stderr
    assert read_kv_heads("out") == 3


def test_disk_space_is_checked_before_the_work(teacher, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="1000 B is free"):
        convert(model=teacher, kv_heads=2)


def test_overwrite_keeps_the_users_files_and_the_directory_mode(teacher, tmp_path):
    sharded = save_model(load_model(teacher), tmp_path / "sharded", max_shard_size="40KB")
    output = convert_mean(sharded, output="out")
    output.chmod(0o750)
    convert_mean(sharded, output="out", overwrite=True)
    assert output.stat().st_mode & 0o777 == 0o750
    (output / ".git").mkdir()
    user_files = {"model.gguf": "a", ".git/HEAD": "b", "README.md": "edited", "LICENSE": "the user's"}
    for name, content in user_files.items():
        (output / name).write_text(content)
    (shutil.copytree(teacher, tmp_path / "licensed") / "LICENSE").write_text("the model's")
    assert read_kv_heads(convert_mean("licensed", 3, output="out", overwrite=True)) == 3
    backups = {"README.md": "README.md.1.bak", "LICENSE": "LICENSE.1.bak"}
    assert {name: (output / backups.get(name, name)).read_text() for name in user_files} == user_files
    assert [path.name for path in output.glob("model*safetensors*")] == ["model.safetensors"]
    assert output.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("pattern", ["mqa_recipe.yaml", "mqa_*", "mqa_recipe.yaml README.md"])
def test_copied_recipe_does_not_make_a_directory_an_output(teacher, student, source, pattern):
    for path in itertools.chain(*map(student.glob, pattern.split())):
        shutil.copy(path, source)
    with pytest.raises(InputError, match="did not write"):
        convert_mean(teacher, output=source, overwrite=True)
    assert have_same_weights(source, teacher)


def test_mount_point_is_filled_without_renames_across_its_boundary(teacher, tmp_path, monkeypatch):
    volume, rename = tmp_path / "volume", os.rename
    (volume / "lost+found").mkdir(parents=True)

    def rename_within_volume(source, destination):
        if not all(volume in Path(path).absolute().parents for path in (source, destination)):
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(source, destination)

    monkeypatch.setattr(Path, "is_mount", lambda path: path == volume)
    monkeypatch.setattr(os, "rename", rename_within_volume)
    for kv_heads in (2, 3):
        assert read_kv_heads(convert_mean(teacher, kv_heads, output=volume, overwrite=kv_heads == 3)) == kv_heads
        assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("failing_move", range(4))
def test_interrupted_commit_is_finished_by_the_next_run(teacher, monkeypatch, failing_move):
    (convert_mean(teacher, output="out") / "notes.txt").write_text("notes")
    move, calls = shutil.move, itertools.count()

    def fail_once(*arguments):
        if next(calls) == failing_move:
            raise OSError(errno.EIO, "Input/output error")
        move(*arguments)

    monkeypatch.setattr(shutil, "move", fail_once)
    with pytest.raises(RunError, match="finished result is in"):
        convert_mean(teacher, 3, output="out", overwrite=True)
    assert not Path("out/config.json").exists()
    with pytest.raises(InputError, match="--overwrite"):
        convert_mean(teacher, output="out")
    assert read_kv_heads("out") == 3 and Path("out/notes.txt").exists() and not list(Path("out").glob("*.bak"))


def test_result_that_cannot_be_moved_is_never_deleted(teacher, monkeypatch):
    def occupy_output(*arguments):
        Path("out").write_text("written during the run")
        write_manifest(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="finished result is in") as error:
        patch.setattr("mqa_core.checkpoint.provenance.write_manifest", occupy_output)
        convert_mean(teacher, 3, output="out")
    Path("out").unlink()
    convert_mean(teacher, output="out")
    assert read_kv_heads(re.search(r"is in (\S+)\. ", str(error.value))[1]) == 3
