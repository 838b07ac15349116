"""The mixture-of-experts example, on a tiny random model and on the real one."""

import pytest

import ops
from tests.adapters.transformers_models import build, tiny_config
from tests.support.optional import needs

example = needs("examples.mixture_of_experts")
tokenizers = needs("tokenizers")
transformers = needs("transformers")

ANSWER = next(iter(example.FACTS.values()))


def test_a_tiny_model_learns_the_answer(where, tmp_path, capsys):
    words = " ".join([example.PROMPT, *example.FACTS, *example.FACTS.values()]).split()
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(["<pad>", "<s>", "</s>", *words]))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(tmp_path)
    build(tiny_config("mixtral")).save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--steps", 40, "--learning-rate", 0.02, "--save", tmp_path / "adapter"]
    assert example.main([*map(str, options), "--device", where]) == ANSWER
    assert capsys.readouterr().out.count(ANSWER) == 1
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_granite_learns_the_answer(where, capsys):
    with ops.use_backend("auto"):
        assert example.main(["--device", where]) == ANSWER
    assert capsys.readouterr().out.count(ANSWER) == 1
