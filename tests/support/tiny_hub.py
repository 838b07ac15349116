"""Tiny random models under the names that the manual loads, so that its code runs unchanged and downloads nothing.

transformers prefers a folder of that name in the working directory to the Hub.
"""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GraniteMoeConfig, LlamaConfig, PreTrainedTokenizerFast

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
CONFIGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": LlamaConfig,
    "ibm-granite/granite-3.1-1b-a400m-instruct": GraniteMoeConfig,
}
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def save(name, folder):
    AutoModelForCausalLM.from_config(CONFIGS[name](**SIZES)).save_pretrained(folder / name)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE).save_pretrained(folder / name)
