import pytest
import torch

from helpers.models import have_same_weights
from mqa_convert import convert
from mqa_core.runtime.compilation import capture_cuda_graph
from mqa_distill import distill
from mqa_eval import evaluate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_gpu_fits_and_scores_as_a_cpu_does(teacher, text):
    shared = {"data": text, "dtype": "float32"}
    students = [
        convert(model=teacher, kv_heads=2, tokens=4096, device=device, output=device, **shared).output
        for device in ("cpu", "cuda")
    ]
    on_cpu, on_gpu = (
        evaluate(teacher=teacher, student=students, max_tokens=2000, device=device, **shared).results
        for device in ("cpu", "cuda")
    )
    assert on_gpu[0].mean_kl == pytest.approx(on_cpu[0].mean_kl, rel=1e-3)
    assert on_cpu[1].mean_kl == pytest.approx(on_cpu[0].mean_kl, rel=0.15)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_seed_gives_the_same_weights_on_a_gpu(teacher, text, dtype):
    for output in ("first", "second"):
        convert(model=teacher, kv_heads=2, data=text, tokens=4096, dtype=dtype, device="cuda", output=output)
    assert have_same_weights("first", "second")


def test_a_gpu_distils_as_a_cpu_does_in_the_same_process(teacher, student, text):
    shared = {"teacher": teacher, "student": student, "data": text, "steps": 20, "seq_len": 32, "dtype": "float32"}
    on_gpu, on_cpu = (distill(device=device, output=device, **shared) for device in ("cuda", "cpu"))
    assert on_gpu.kl_after < on_gpu.kl_before
    assert on_gpu.kl_after == pytest.approx(on_cpu.kl_after, rel=0.01)


def test_compiled_training_matches_eager_training_in_bfloat16(teacher, student, text):
    shared = {"teacher": teacher, "student": student, "data": text, "steps": 40, "seq_len": 32, "dtype": "bfloat16"}
    # Most single updates at this rate are below bfloat16's resolution, so they need the compensation.
    eager, compiled = (
        distill(compile=mode, output=mode, learning_rate=1e-4, save_every=7, **shared) for mode in ("never", "always")
    )
    assert compiled.kl_before - compiled.kl_after == pytest.approx(eager.kl_before - eager.kl_after, rel=0.1)
    assert eager.kl_after < eager.kl_before


def test_a_cuda_graph_replays_kernels_unless_they_synchronize():
    source, result = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    functions = (lambda: result.copy_(2 * source), lambda: result.fill_(2 * float(source[0])))
    replays = [capture_cuda_graph(function, source.device) for function in functions]
    assert replays[0] is not functions[0] and replays[1] is functions[1]
    source.fill_(3)
    replays[0]()
    assert result.tolist() == [6] * 4
