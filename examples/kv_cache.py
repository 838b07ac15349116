"""Beam search with a KV cache that stays quantized, next to transformers' own cache."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ops.adapters.transformers import quantize_cache

PROMPT = "The lighthouse stood on a rock two miles from the shore. For forty years the same keeper had"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--format", default="int8", help="of the codes, such as int4")
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=100, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.beams < 1 or arguments.tokens < 1 or not arguments.prompt:
        parser.error("--beams and --tokens must be at least 1, and --prompt must not be empty")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = model.to(arguments.device)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
    options = {"num_beams": arguments.beams, "max_new_tokens": arguments.tokens, "do_sample": False}
    print("float32:", repr(tokenizer.decode(model.generate(**prompt, **options)[0])))

    quantize_cache(model, arguments.format)
    output = model.generate(**prompt, **options, return_dict_in_generate=True)
    print(f"{arguments.format + ':':8}", repr(tokenizer.decode(output.sequences[0])))
    cache = output.cache
    print(f"The cache holds {cache.get_seq_length()} tokens a beam in {cache.nbytes / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
