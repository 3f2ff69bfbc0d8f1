from dataclasses import replace

import pytest
import torch

from helpers.fit import convert_with
from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.config import FitConfig
from mqa_convert.fit.end_to_end.head_scales import apply_head_scales, compute_log_scale_gradient
from mqa_convert.fit.end_to_end.tuner import compute_projection_lr_scale
from mqa_convert.fit.layerwise.fit_layer import STAGES
from mqa_convert.fit.layerwise.stage import Stage
from mqa_core.architectures.families import FAMILIES
from mqa_core.architectures.spec import Architecture

SIZE = 4


def iterate_projections(model_type, has_bias):
    architecture = Architecture(FAMILIES[model_type], {}, {}, None, 1, 12, query_heads=4, kv_heads=2, head_dim=SIZE)
    for projection, shape in architecture.projection_shapes.items():
        tensors = {f"{projection}.weight": torch.randn(shape)}
        tensors |= {f"{projection}.bias": torch.randn(shape[0])} if has_bias else {}
        heads = shape[projection == architecture.family.output_projection] // SIZE
        yield architecture, projection, tensors, heads


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_log_scale_gradient_equals_autograd(model_type, has_bias):
    torch.manual_seed(0)
    for architecture, projection, tensors, heads in iterate_projections(model_type, has_bias):
        log_scales, grad_outputs = (
            torch.randn(heads, 1 + SIZE),
            {name: torch.randn_like(t) for name, t in tensors.items()},
        )
        with torch.enable_grad():
            scaled = apply_head_scales(architecture, projection, tensors, log_scales.requires_grad_())
            (expected,) = torch.autograd.grad(
                sum((scaled[name] * grad_outputs[name]).sum() for name in scaled), log_scales
            )
        torch.testing.assert_close(
            compute_log_scale_gradient(architecture, projection, scaled, grad_outputs), expected, atol=1e-4, rtol=0
        )


def test_head_scale_affects_only_its_head():
    torch.manual_seed(0)
    for architecture, projection, tensors, heads in iterate_projections("llama", has_bias=True):
        log_scales, factors = torch.zeros(heads, 1 + SIZE), torch.ones(heads * SIZE)
        log_scales[1, 0], factors[SIZE : 2 * SIZE] = torch.tensor(3.0).log(), 3
        inputs = torch.randn(5, tensors[f"{projection}.weight"].shape[1])
        if projection == architecture.family.output_projection:
            expected = torch.nn.functional.linear(inputs * factors, *tensors.values())
        else:
            expected = torch.nn.functional.linear(inputs, *tensors.values()) * factors
        scaled = apply_head_scales(architecture, projection, tensors, log_scales)
        torch.testing.assert_close(torch.nn.functional.linear(inputs, *scaled.values()), expected)


def test_fused_learning_rate_follows_the_smallest_part():
    architecture = Architecture(FAMILIES["phi3"], {}, {}, None, 1, 16, query_heads=4, kv_heads=1, head_dim=4)
    fused = torch.cat([torch.full((16, 16), 9.0), torch.full((4, 16), 3.0), torch.ones(4, 16)])
    expected = compute_projection_lr_scale(architecture, "o_proj", torch.ones(16, 16))
    assert compute_projection_lr_scale(architecture, "qkv_proj", fused) == expected


def test_head_scales_reduce_kl_after_output_downscaling(teacher, text, monkeypatch):
    class DownscaleOutput(Stage):
        def propose_weights(self):
            return replace(self.fit.weights, output=0.7 * self.fit.weights.output)

        def get_checks(self, candidate):
            return []

    monkeypatch.setitem(STAGES, "downscale", DownscaleOutput)
    overrides = {"layer_stages": (*FitConfig().layer_stages, "downscale")}
    overrides |= {"end_to_end.weight_lr_multiplier": 0.0, "end_to_end.full_rate_kl": 1e-9}
    log = StageLog()
    convert_with(overrides, log, model=teacher, kv_heads=2, data=text, tokens=8192)
    kl = log.results[-1].checks[0]
    assert kl.after < 0.9 * kl.before
