"""Rewrites tests/calls/vllm.json with what vLLM's chat completions server reads in each case's text.

It needs vLLM and no GPU. openai-harmony downloads o200k_base.tiktoken, unless TIKTOKEN_ENCODINGS_BASE names its folder.
"""

import json
from pathlib import Path

import vllm
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.message_assembly import assemble_chat_message_fields
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser import ParserManager

PATH = Path(__file__).parents[1] / "calls" / "vllm.json"


def byte_tokenizer(special, added=()):
    """Stands in for a model's tokenizer, since these parsers look only for the tokens of their tags."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


class HarmonyTokenizer:
    """Harmony is parsed from token ids, so it takes the real vocabulary."""

    def encode(self, text):
        return get_encoding().encode(text, allowed_special="all")

    def decode(self, ids):
        return get_encoding().decode(ids)


QWEN = byte_tokenizer(["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"])
# Each family's --tool-call-parser, --reasoning-parser and tokenizer, and how its prompt ends.
FAMILIES = {
    "qwen3_xml": ("qwen3_xml", "qwen3", QWEN, "<|im_start|>assistant\n<think>\n"),
    "granite": ("granite", None, byte_tokenizer(["<|tool_call|>"]), "<|start_of_role|>assistant<|end_of_role|>"),
    "harmony": ("openai", "openai_gptoss", HarmonyTokenizer(), "<|start|>assistant"),
}


def parsed(arguments):
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False)  # Python reads NaN, which is not JSON.
    except ValueError:
        return arguments
    return value


def read(family, text, tools):
    """Takes the steps of `chat_completion_full_generator`."""
    tool_parser, reasoning_parser, tokenizer, prompt = FAMILIES[family]
    request = ChatCompletionRequest(
        messages=[], tools=[{"type": "function", "function": tool} for tool in tools], tool_choice="auto"
    )
    kind = ParserManager.get_parser(tool_parser, reasoning_parser, True, is_harmony=family == "harmony")
    parser = kind(tokenizer, request.tools, chat_template_kwargs={})
    parser.set_prompt_token_ids(tokenizer.encode(prompt))
    parts = parser.parse(text, request, enable_auto_tools=True, model_output_token_ids=tokenizer.encode(text))
    message = assemble_chat_message_fields(request, *parts, enable_auto_tools=True, parser_cls=kind)
    calls = [{"name": call.function.name, "arguments": parsed(call.function.arguments)} for call in message.tool_calls]
    return {"parser": family, "text": text, "calls": calls, "content": message.content, "reasoning": message.reasoning}


def one_to_a_line(values):
    return "[\n" + ",\n".join(json.dumps(value, ensure_ascii=False) for value in values) + "\n]"


if __name__ == "__main__":
    record = json.loads(PATH.read_text(encoding="utf-8"))
    tools = one_to_a_line(record["tools"])
    cases = one_to_a_line(read(case["parser"], case["text"], record["tools"]) for case in record["cases"])
    PATH.write_text(f'{{"vllm": "{vllm.__version__}", "tools": {tools}, "cases": {cases}}}\n', encoding="utf-8")
