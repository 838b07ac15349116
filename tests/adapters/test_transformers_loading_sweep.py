"""`load_quantized` gives every model type of transformers with experts the right weights, or refuses it by name."""

import re
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.adapters import transformers_models
from tests.adapters.published_checkpoints import block_fp8, compressed, float_state, publish, read
from tests.adapters.test_transformers_sweep import has_experts, reference, sweep
from tests.adapters.transformers_models import TASKS, auto, build, tiny_config
from tests.support.optional import needs

transformers = needs("transformers")
adapter = needs("ops.adapters.transformers")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_kernels"), pytest.mark.filterwarnings("ignore")]

MORE_TASKS = {
    "multimodal": (transformers.AutoModelForImageTextToText, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "base": (transformers.AutoModel, auto.MODEL_MAPPING_NAMES),
}
INKLING = {"unpadded_vocab_size": 128, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
# These have conversions of their own. At these sizes they load, which is all that is asked of them here.
MORE_SIZES = {
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 16],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    },
    "glm4v_moe_vision": {"out_hidden_size": 64},
    "inkling2_text": INKLING,
    "inkling2_loop_text": INKLING | LOOP | {"num_hidden_layers": 4, "layer_types": None},
    "inkling2_vision": {"text_hidden_size": 64, "projection_hidden_dim": 64},
}


def mixtures():
    """Each model type once, with the first head that it has."""
    tasks = {name: task for task, (_, types) in reversed((TASKS | MORE_TASKS).items()) for name in types}
    return [(task, name) for name, task in tasks.items() if has_experts(transformers.CONFIG_MAPPING[name])]


def files_of_experts(model, folder):
    """The names under which the files hold the experts' weights: those that hold a value that only these have."""
    marked = [
        getattr(experts, name)
        for experts in adapter.expert_weights.experts_in(model)
        for name in adapter.expert_weights.weight_names(experts)
    ]
    values = [weight.clone() for weight in marked]
    for weight in marked:
        weight.fill_(123)
    model.save_pretrained(folder)
    for weight, value in zip(marked, values, strict=True):
        weight.copy_(value.normal_(std=0.1))
    return {name for name, tensor in read(folder).items() if (tensor == 123).all()}


@mock.patch.dict(TASKS, MORE_TASKS)
@mock.patch.dict(transformers_models._EXCEPTIONS, MORE_SIZES)
def test_every_mixture_is_right_or_refused(tmp_path):
    makers = {
        "block FP8": block_fp8((16, 32)),
        "W4A16": compressed("W4A16_ASYM", group_size=16),
        "FP8_DYNAMIC": compressed("FP8_DYNAMIC"),
    }

    @torch.no_grad()
    def check(task, model_type):
        folder = tmp_path / model_type
        with reference():
            model = build(tiny_config(model_type, task), task)
            names = files_of_experts(model, folder / "marked")
            model.save_pretrained(folder)
            load = type(model).from_pretrained
            plain, report = load(folder, output_loading_info=True)
            assert not report["missing_keys"]
            plain.save_pretrained(folder / "again")
            survives_saving = not load(folder / "again", output_loading_info=True)[1]["missing_keys"]
        if not names:
            with pytest.raises(RuntimeError, match="has no module that takes an experts_implementation"):
                adapter.load_quantized(folder, "int4")
            yield "has no experts module"
            return
        expected = adapter.quantize_experts(plain, "int4").state_dict()
        assert_close(adapter.load_quantized(folder, "int4").state_dict(), expected, rtol=0, atol=0)
        yield "quantizes"

        def is_quantized(name, weight):
            is_linear = weight.ndim == 2 and name.endswith("_proj.weight") and weight.size(1) % 16 == 0
            return name in names or is_linear

        for layout, maker in makers.items():
            codes, floats = publish(model, maker, folder / layout, is_quantized)
            try:
                loaded = adapter.load_quantized(codes)
            except RuntimeError as error:
                if not re.match(r"load_quantized: .*cannot be kept", str(error)):
                    raise
                yield f"refuses {layout}"
                continue
            assert_close(float_state(loaded), dict(load(floats).state_dict()), rtol=0, atol=0)
            yield f"keeps {layout}"
            if not survives_saving:
                yield "transformers cannot load what it saves of the floats"
                continue
            loaded.save_pretrained(folder / layout / "again")
            assert_close(float_state(load(folder / layout / "again")), float_state(loaded), rtol=0, atol=0)

    outcomes = sweep(check, mixtures())
    assert len(outcomes["quantizes"]) >= 60
    for layout in makers:
        assert {"deepseek_v3", "glm4_moe", "granitemoe", "mixtral", "qwen3_moe"} <= outcomes[f"keeps {layout}"]
