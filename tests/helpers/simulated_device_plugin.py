"""With `pytest -p helpers.simulated_device_plugin`, `--device auto` selects the simulated device."""

from helpers.simulated_device import register_device

register_device()
