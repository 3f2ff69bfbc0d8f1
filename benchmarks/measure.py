"""Run a program, and measure its wall time and peak memory."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

PEERS = Path(__file__).with_name("peers")


@dataclass(frozen=True)
class Run:
    seconds: float
    gib: float
    output: str

    @property
    def result(self) -> Any:
        """The JSON object that the program printed last."""
        return json.loads(self.output[self.output.rfind("\n{") + 1 :])


def run_and_measure(*argv: object) -> Run:
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, argv)), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {argv}")
    return Run(time.perf_counter() - start_time, usage.ru_maxrss / 2**20, output)


def run_command(command: str, **options: object) -> Run:
    argv: list[object] = [Path(sys.executable).with_name(f"mqa-{command}"), "--json", "--quiet"]
    for name, value in options.items():
        if value is not None:
            argv += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return run_and_measure(*argv)


def print_table(rows: list[dict[str, object]]) -> None:
    print(tabulate(rows, "keys", "github", floatfmt=".4g"), flush=True)
