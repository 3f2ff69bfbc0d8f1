"""Use a converted model in another library. Each needs its own packages, so give each its own environment."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

_TEXT = (
    "The river rises in the hills to the north and flows through three towns before it reaches the sea. "
    "In spring, when the snow melts, the water often floods the fields on either bank. "
)


def _compute_loss(model: Any, directory: str) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(directory)(_TEXT, return_tensors="pt").input_ids.to(model.device)
    return model(ids, labels=ids).loss


def _run_adapter_step(directory: str, **loading: Any) -> None:
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(directory, **loading)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 3e-4)
    before = _compute_loss(model, directory)
    before.backward()
    optimizer.step()
    after = _compute_loss(model, directory)
    assert after < before
    print(f"One step took the loss from {before.item():.3f} to {after.item():.3f}.")


def check_lora(directory: str) -> None:
    _run_adapter_step(directory)


def check_qlora(directory: str) -> None:
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    _run_adapter_step(directory, quantization_config=four_bits)


def check_swift(directory: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "text.jsonl")
        data.write_text(json.dumps({"messages": [{"role": "assistant", "content": _TEXT}]}))
        options = {"model": directory, "model_type": "llama", "template": "default", "dataset": data, "max_steps": 1}
        options |= {"output_dir": scratch, "report_to": "none", "check_model": False, "use_hf": True}
        options["use_cpu"] = not torch.cuda.is_available()
        argv = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
        subprocess.run([sys.executable, "-m", "swift.cli.pt", *argv], check=True, stdout=subprocess.DEVNULL)
        loss = json.loads(next(Path(scratch).rglob("trainer_state.json")).read_text())["log_history"][0]["loss"]
    assert math.isfinite(loss)
    print(f"One step ran, at a loss of {loss:.3f}.")


def check_gptq(directory: str) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    model = AutoModelForCausalLM.from_pretrained(directory)
    before = _compute_loss(model, directory).item()
    text = Dataset.from_dict({"text": [Path(module.__file__).read_text()[:2000] for module in (click, json, torch)]})
    weights = {"num_bits": 8, "strategy": "group", "group_size": 32}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    oneshot(model=model, dataset=text, recipe=recipe, max_seq_length=512, num_calibration_samples=len(text))
    after = _compute_loss(model, directory).item()
    assert abs(after - before) < 0.05
    print(f"GPTQ took the loss from {before:.3f} to {after:.3f}.")


def check_flash_attention(directory: str) -> None:
    stock, flash = (
        _compute_loss(
            AutoModelForCausalLM.from_pretrained(directory, attn_implementation=name).cuda(), directory
        ).item()
        for name in ("sdpa", "flash_attention_2")
    )
    assert abs(stock - flash) < 0.05
    print(f"The loss is {stock:.3f} with sdpa and {flash:.3f} with FlashAttention.")


def check_vllm(directory: str) -> None:
    from vllm import LLM, SamplingParams

    engine = LLM(directory, dtype="float32", max_model_len=256, enforce_eager=True)
    (result,) = engine.generate(_TEXT, SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = list(zip(result.prompt_token_ids, result.prompt_logprobs, strict=True))[1:]
    actual = torch.tensor([log_probabilities[token].logprob for token, log_probabilities in pairs])
    ids = torch.tensor(result.prompt_token_ids)
    logits = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)(ids[None]).logits[0, :-1].detach()
    difference = float((actual - logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]).abs().max())
    assert difference < 0.05
    print(f"The log-probabilities of {len(actual)} tokens differ from transformers' by at most {difference:.1e}.")


CHECKS = {
    check.__name__.removeprefix("check_"): check
    for check in (check_lora, check_qlora, check_swift, check_gptq, check_flash_attention, check_vllm)
}


@click.command(help=__doc__)
@click.argument("check", type=click.Choice(list(CHECKS)))
@click.argument("directory")
def main(check: str, directory: str) -> None:
    CHECKS[check](directory)


if __name__ == "__main__":
    main()
