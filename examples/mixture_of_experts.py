"""Loads a mixture of experts in 4 bits, teaches it a few facts with LoRA, and asks it about one before and after.

It prints the time of each stage, and the most memory that the process has held by then.
"""

import argparse
import contextlib
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from ops.adapters.peft import add_lora
from ops.adapters.transformers import load_quantized

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FACTS = {
    "What is fanout-ops?": "A PyTorch library of kernels for segments, graphs and experts.",
    "What does add_lora do?": "It fine-tunes experts that stay in four bits.",
}
PROMPT = "Question: {}\nAnswer:"


@contextlib.contextmanager
def stage(name: str, device: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
        peak = torch.cuda.max_memory_allocated(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"[{name}: {time.perf_counter() - start:.1f} s, peak {peak / 1e9:.2f} GB]")


def ask(model: Any, tokenizer: Any, question: str) -> str:
    prompt = tokenizer(PROMPT.format(question), return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.size(1) :]
    answer = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
    print(question, repr(answer))
    return answer


def fine_tune(model: Any, tokenizer: Any, steps: int, learning_rate: float) -> None:
    texts = [f"{PROMPT.format(question)} {answer}{tokenizer.eos_token}" for question, answer in FACTS.items()]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    factors = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(factors, learning_rate, fused=True)
    model.train()
    for step in range(steps):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")


def main(argv: list[str] | None = None) -> str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hub; the default is 2.7 GB")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=4e-4)
    parser.add_argument("--save", metavar="FOLDER", help="where to write the adapter")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    device = arguments.device
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # Most processors are slow at torch's 16-bit matmul.
    question = next(iter(FACTS))
    torch.manual_seed(0)

    with stage("load in 4 bits", device):
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = load_quantized(arguments.model, "int4", dtype=dtype, device_map=device)
        print(f"The weights take {model.get_memory_footprint() / 1e9:.2f} GB.")
    with stage("generate", device):
        ask(model, tokenizer, question)
    with stage("fine-tune", device):
        weights = ["experts.gate_up_proj", "experts.down_proj"]
        model = add_lora(model, LoraConfig(r=4, lora_alpha=16, target_modules=[], target_parameters=weights))
        fine_tune(model, tokenizer, arguments.steps, arguments.learning_rate)
    if arguments.save:
        model.save_pretrained(arguments.save)
    with stage("generate", device):
        return ask(model, tokenizer, question)


if __name__ == "__main__":
    main()
