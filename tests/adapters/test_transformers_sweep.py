"""Every model type of transformers that runs tiny is right under `"fanout"`, or is refused by name."""

import collections
import contextlib
import traceback
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import ops
from ops.attention.cache_attention import cache_attention
from tests.adapters.transformers_models import TASKS, build, tiny_config
from tests.support.optional import needs

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = [pytest.mark.usefixtures("without_kernels"), pytest.mark.filterwarnings("ignore")]

TOKENS = torch.arange(3, 21).view(2, 9)
PROMPTS = torch.arange(3, 101).view(2, 49)  # Long enough to reach the codes.
TYPES = [(task, model_type) for task, (_, types) in TASKS.items() for model_type in types]


class NotTinyError(Exception):
    """transformers' own model does not run at these sizes, so there is nothing to compare with."""


@contextlib.contextmanager
def reference():
    try:
        yield
    except Exception as error:
        raise NotTinyError from error


def sweep(check, cases):
    """The model types by outcome: the words that `check` yields, `"refused"` or `"not tiny"`. Any fault fails it."""
    outcomes = collections.defaultdict(set)
    faults = []
    for task, model_type in cases:
        try:
            for outcome in check(task, model_type):
                outcomes[outcome].add(model_type)
        except NotTinyError:
            outcomes["not tiny"].add(model_type)
        except Exception as error:
            if isinstance(error, NotImplementedError) and '"fanout"' in str(error):
                outcomes["refused"].add(model_type)
            else:
                faults.append(f"{task} {model_type}: {traceback.format_exc(limit=-2)}")
    for outcome, types in sorted(outcomes.items()):
        print(f"{outcome}: {len(types)}: {' '.join(sorted(types))}")
    assert not faults, "\n".join(faults)
    return outcomes


def assert_alike(actual, expected):
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    assert_close(actual, expected, rtol=0, atol=1e-4 * largest)


def inputs_for(task, padded, tokens=TOKENS):
    inputs = {"input_ids": tokens}
    if padded:
        left_padded = (torch.arange(tokens.size(1)) >= torch.tensor([[0], [4]])).long()
        inputs["attention_mask"] = left_padded if task == "causal" else left_padded.flip(1)
    return inputs


def logits(model, task, padded):
    torch.manual_seed(1)  # Some hash or sample as they attend.
    inputs = inputs_for(task, padded)
    if task == "seq2seq":
        return model(**inputs, decoder_input_ids=TOKENS[:, :5]).logits
    result = model(**inputs).logits
    return result[inputs["attention_mask"].bool()] if padded and result.shape[:2] == TOKENS.shape else result


def generated(model, task, padded, **options):
    """The logits of a prompt and two steps. The padded batch also has beams."""
    torch.manual_seed(1)
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1 + padded}
    inputs = inputs_for(task, padded, TOKENS if model.config.is_encoder_decoder else PROMPTS)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = PROMPTS
    output = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


@torch.no_grad()
def check_attention(task, model_type):
    with reference():
        config = tiny_config(model_type, task)
        plain = build(config, task)
        expected = [logits(plain, task, padded) for padded in (False, True)]
        assert all(each.isfinite().all() for each in expected)
    try:
        model = build(config, task, attn_implementation="fanout")
    except NotImplementedError:
        yield from check_cache(task, plain, plain)  # As the refusal advises.
        raise
    for padded in (False, True):
        assert_alike(logits(model, task, padded), expected[padded])
    yield from check_cache(task, model, plain)
    yield "right"
    yield f"runs {model.config._attn_implementation}"


def check_cache(task, model, plain):
    """int32 codes are as good as floats, so any difference is a fault."""
    if task == "masked":
        return
    try:
        expected = [generated(plain, task, padded) for padded in (False, True)]
    except Exception:
        yield "does not generate"
        return
    for padded in (False, True):
        try:
            cache = adapter.QuantizedCache(model.config, "int32")
        except NotImplementedError as error:
            assert model.config.model_type in str(error)  # noqa: PT017
            yield "cache refused"
            return
        with mock.patch.object(adapter.attention, "cache_attention", wraps=cache_attention) as on_codes:
            assert_alike(generated(model, task, padded, cache=cache), expected[padded])
    if any(call.args[1].numel() for call in on_codes.call_args_list):
        yield "attends from codes"


def test_every_model_type_is_right_or_refused():
    outcomes = sweep(check_attention, TYPES)
    assert len(outcomes["right"]) >= 180
    assert {"llama", "gpt2", "bart", "falcon", "gemma4_text", "jamba"} <= outcomes["attends from codes"]
    assert {"gemma2", "gpt_oss"} <= outcomes["attends from codes"]
    assert {"bloom", "mpnet", "gpt_neo", "t5", "mpt", "mamba"} <= outcomes["right"]
    assert not {"t5", "mpt", "bloom"} & outcomes["does not generate"]
    assert "longt5" in outcomes["refused"]


@pytest.mark.slow
def test_every_model_type_that_takes_a_static_cache_takes_a_fixed_size():
    @torch.no_grad()
    def check(task, model_type):
        with reference():
            model = build(tiny_config(model_type, task), task)
            expected = generated(model, task, padded=True, cache_implementation="static")
            assert_alike(generated(model, task, padded=True), expected)
        try:
            adapter.quantize_cache(model, "int32")
        except NotImplementedError:
            yield "cache refused"
            return
        assert_alike(generated(model, task, padded=True, cache_implementation="static"), expected)
        yield "right"

    outcomes = sweep(check, [case for case in TYPES if case[0] != "masked"])
    assert {"llama", "gpt2", "bart", "t5", "gemma2", "gemma4_text", "gpt_oss", "jamba"} <= outcomes["right"]


def gradients(model, task):
    torch.manual_seed(1)
    loss = logits(model, task, padded=False).sin().sum()
    parameters = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def has_experts(config_class):
    names = " ".join(config_class.__dataclass_fields__)
    parts = [part for part in config_class.sub_configs.values() if hasattr(part, "__dataclass_fields__")]
    return "expert" in names or "moe" in names or any(map(has_experts, parts))


def mixtures():
    return [(task, name) for task, name in TYPES if has_experts(transformers.CONFIG_MAPPING[name])]


def test_every_mixture_has_the_eager_gradients_and_stores_its_codes(tmp_path):
    def check(task, model_type):
        with reference():
            config = tiny_config(model_type, task)
            expected = gradients(build(config, task, experts_implementation="eager"), task)
            assert expected.isfinite().all()
        with warnings.catch_warnings(record=True, action="always") as notices:
            model = build(config, task, experts_implementation="fanout")
        with mock.patch.object(adapter.experts, "switch_linear", wraps=ops.switch_linear) as ours:
            assert_alike(gradients(model, task), expected)
        if not ours.called:
            assert any("has no effect" in str(warning.message) for warning in notices)
            yield "notice"
            return
        yield "right"
        folder = tmp_path / task / model_type
        adapter.quantize_experts(model).save_pretrained(folder)
        loaded = type(model).from_pretrained(folder)
        with torch.no_grad():
            assert_alike(logits(loaded, task, padded=False), logits(model, task, padded=False))
        # As a transformers without the adapter would, after a user has got past its first refusal.
        config = transformers.AutoConfig.from_pretrained(folder)
        del config.quantization_config
        with (
            mock.patch.object(adapter.checkpoints, "check_loaded"),
            pytest.raises(RuntimeError, match=r"mismatched|conversion"),
        ):
            type(model).from_pretrained(folder, config=config, experts_implementation="eager")

    outcomes = sweep(check, mixtures())
    assert len(outcomes["right"]) >= 45
    assert "llama4_text" in outcomes["notice"]
