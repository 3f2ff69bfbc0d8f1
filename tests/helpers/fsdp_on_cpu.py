"""mqa-distill with FSDP enabled, which accelerate does by itself only on GPUs."""

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

from mqa_distill import distributed, setup
from mqa_distill.cli import main


class ShardingAccelerator(Accelerator):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.state.distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
        )

    def prepare(self, *parts):
        prepared = super().prepare(*parts)
        assert all(isinstance(weight, DTensor) for weight in prepared[0].parameters())
        return prepared


def shard_and_check(model, device):
    distributed.shard_frozen_model(model, device)
    assert all(isinstance(weight, DTensor) for weight in model.model.layers.parameters())


setup.shard_frozen_model = shard_and_check
distributed.Accelerator = ShardingAccelerator
main()
