import pytest
import torch

from helpers.models import INPUT_IDS, LLAMA_SIZES, build_config, build_random_model, compute_logits
from mqa_core.modeling.forward import compute_hidden_states
from mqa_core.modeling.lm_head import LMHead
from mqa_core.storage.tensor_cache import TensorCache
from mqa_core.training.adam import Adam, AdamConfig, update_cached_parameter
from mqa_core.training.distillation_loss import IGNORE_INDEX, Objective, compute_distillation_loss


@pytest.mark.parametrize(("temperature", "ce_weight"), [(1.0, 0.0), (2.0, 0.0), (0.7, 0.3), (1.0, 1.0)])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, 3.0)])
def test_chunked_loss_and_gradients_equal_the_reference(temperature, ce_weight, scale, cap):
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(*shape, requires_grad=True) for shape in ((200, 8), (30, 8), (30,))]
    teacher, teacher_head, targets = torch.randn(200, 5), LMHead(torch.randn(30, 5)), torch.randint(30, (200,))
    targets[::7] = IGNORE_INDEX
    actual = compute_distillation_loss(
        hidden,
        LMHead(weight, bias, scale, cap, chunk_tokens=64),
        teacher,
        teacher_head,
        targets,
        Objective(temperature, ce_weight),
    )
    logits = (hidden @ weight.T + bias) * scale
    logits = (logits / cap).tanh() * cap if cap else logits
    expected = (teacher @ teacher_head.weight.T / temperature).softmax(-1)
    kl = (expected * (expected.log() - (logits / temperature).log_softmax(-1)))[targets != IGNORE_INDEX].sum()
    reference = (1 - ce_weight) * temperature**2 * kl + ce_weight * torch.nn.functional.cross_entropy(
        logits, targets, reduction="sum"
    )
    torch.testing.assert_close(actual, reference)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * loss, inputs) for loss in (actual, reference)), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4}),
    ],
)
def test_head_gives_the_models_own_logits(model_type, settings):
    settings = {key: float(value) for key, value in settings.items()}
    model = build_random_model(build_config(model_type, **LLAMA_SIZES | settings))
    torch.testing.assert_close(
        LMHead.from_model(model).compute_logits(compute_hidden_states(model, INPUT_IDS)), compute_logits(model)
    )


def test_samples_follow_the_distribution():
    probabilities = torch.tensor([0.5, 0.0, 0.2, 0.3])
    head = LMHead(probabilities.clamp(min=1e-30).log()[:, None])
    drawn = head.sample_tokens(torch.ones(20000, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(drawn.bincount() / 20000, probabilities, atol=0.01, rtol=0)


def test_updates_below_bfloat16_resolution_accumulate():
    weight = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
    optimizer = Adam([weight], AdamConfig(use_compensation=True))
    optimizer.set_learning_rate(1e-4)
    for _ in range(1000):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.tolist() == pytest.approx([0.9] * 8, abs=0.01)


def test_cached_adam_equals_torch_adam(tmp_path):
    gradients, weight = torch.randn(5, 3, 4, generator=torch.manual_seed(0)), torch.zeros(3, 4)
    optimizer = torch.optim.Adam([weight], 0.1, AdamConfig().betas)
    with TensorCache(tmp_path, weight.device, 0) as cache:
        for gradient in gradients:
            weight.grad = gradient
            optimizer.step()
            update_cached_parameter(cache, "weight", gradient, 0.1, AdamConfig())
        torch.testing.assert_close(cache["weight"], weight)


def test_token_weights_equal_repeated_tokens():
    torch.manual_seed(0)
    hidden, teacher, head = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8), LMHead(torch.randn(30, 8))
    targets, rows, objective = torch.tensor([4, 5, 6]), [0, 1, 1, 1], Objective(2.0, 0.3)
    weighted = compute_distillation_loss(hidden, head, teacher, head, targets, objective, torch.tensor([1.0, 3.0, 0.0]))
    repeated = compute_distillation_loss(hidden[rows], head, teacher[rows], head, targets[rows], objective)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, hidden)) for loss in (weighted, repeated)))
