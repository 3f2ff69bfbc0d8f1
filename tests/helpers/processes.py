"""Run the commands."""

import subprocess
import sys
import time
from pathlib import Path


def format_flags(**options):
    items = [
        (name, item) for name, value in options.items() for item in (value if isinstance(value, list) else [value])
    ]
    pairs = ([f"--{name.replace('_', '-')}"] + [str(value)] * (value is not True) for name, value in items)
    return [argument for pair in pairs for argument in pair]


def build_argv(name, **options):
    return [str(Path(sys.executable).with_name(f"mqa-{name}")), *format_flags(**options)]


def start_process_and_wait_until(argv, is_ready):
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 120
    while not is_ready():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate(timeout=5)
        time.sleep(0.002)
    return process
