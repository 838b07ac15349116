"""The KV-cache example, on a tiny random GPT-2."""

import re

from tests.support.optional import needs


def test_it_prints_both_texts_and_the_size(where, tmp_path, monkeypatch, capsys):
    transformers = needs("transformers")
    example = needs("examples.kv_cache")
    config = transformers.GPT2Config(vocab_size=259, n_embd=64, n_layer=2, n_head=2, initializer_range=0.1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path)
    options = [f"--model={tmp_path}", "--prompt=Once", "--tokens=4", f"--device={where}"]
    monkeypatch.setattr("sys.argv", ["kv_cache.py", *options])
    example.main()
    printed = capsys.readouterr().out
    floats, codes = re.findall(r"^(?:float32|int8): +(.Once.*)$", printed, re.MULTILINE)
    assert floats == codes
    assert "holds 8 tokens a beam" in printed
