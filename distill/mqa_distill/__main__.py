"""For `accelerate launch -m mqa_distill`."""

from mqa_distill.cli import main

main()
