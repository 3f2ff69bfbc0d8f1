import random

import pytest
import torch

from mqa_core.modeling.cpu_attention import compute_causal_attention
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_core.storage.tensor_cache import TensorCache


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN replaces MKL only")
def test_large_products_run_through_onednn_and_equal_the_stock_ones():
    rows, weight, bias = torch.randn(2, 512, 512), torch.randn(512, 512), torch.randn(512)

    def compute_products():
        return torch.nn.functional.linear(rows, weight, bias), torch.addmm(bias, rows[0], weight.T), rows @ weight.T

    with torch.profiler.profile() as profile, torch.no_grad(), use_onednn_matmul(rows.device, rows.dtype):
        actual = compute_products()
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    torch.testing.assert_close(actual, compute_products(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("token_count", [1, 7, 128, 300])
def test_blocked_attention_equals_the_stock_kernel(token_count, seed):
    torch.manual_seed(seed)
    query, key, value = (torch.randn(2, heads, token_count, 4, requires_grad=True) for heads in (6, 2, 2))
    stock = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    outputs = compute_causal_attention(query, key, value, 0.5), stock.transpose(1, 2)
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(output.square().sum(), (query, key, value)) for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_tensor_cache_behaves_like_a_dict(tmp_path, seed):
    rng, expected = random.Random(seed), {}
    with TensorCache(tmp_path, torch.device("cpu"), 100) as cache:
        for _ in range(200):
            key = rng.randrange(10)
            if key in expected and rng.random() < 0.3:
                del cache[key], expected[key]
            else:
                dtype = rng.choice([torch.bfloat16, torch.float32])
                cache[key] = expected[key] = torch.randn(rng.randint(1, 4), 3).to(dtype)
            torch.testing.assert_close({key: cache[key] for key in range(10) if key in cache}, expected)
        assert not list(tmp_path.iterdir())
