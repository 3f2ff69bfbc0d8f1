"""Device placement, where there is no GPU."""

import subprocess
import sys
from pathlib import Path


def test_the_commands_use_one_device_and_steps_seldom_synchronize(teacher, student, text):
    script = Path(__file__).parents[1] / "helpers" / "run_on_simulated_device.py"
    result = subprocess.run([sys.executable, script, teacher, student, text], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
