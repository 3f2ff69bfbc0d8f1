"""Independent random streams from one --seed."""

import random

import torch


def create_generator(seed: int, stream_name: str, device: torch.device | str = "cpu") -> torch.Generator:
    """Changing a `stream_name` changes the results for a given `seed`."""
    return torch.Generator(device).manual_seed(random.Random(f"{stream_name}:{seed}").getrandbits(63))
