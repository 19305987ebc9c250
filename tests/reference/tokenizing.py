"""What Transformers and tiktoken make of tokenizers' files."""

import base64
import json
from pathlib import Path

import tiktoken
import tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode


def texts(folder, texts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    bare = tokenizer(texts, add_special_tokens=False).input_ids
    return {
        "prompts": tokenizer(texts).input_ids,
        "bare": bare,
        "ordinary": tokenizer(texts, add_special_tokens=False, split_special_tokens=True).input_ids,
        "decoded": [tokenizer.decode(ids) for ids in bare],
        "bos_and_eos": [tokenizer.bos_token_id, tokenizer.eos_token_id],
        "size": len(tokenizer),
    }


def chats(folder, chats, template=None):
    """For each (messages, tools): its ids, and those of the prompt for its last turn."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(messages, tools, **options):
        return tokenizer.apply_chat_template(messages, tools, chat_template=template, return_dict=False, **options)

    return [[ids(messages, tools), ids(messages[:-1], tools, add_generation_prompt=True)] for messages, tools in chats]


def train_byte_level(folder, texts):
    """Writes vocab.json and merges.txt, and the same pieces as a tiktoken file."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.train_from_iterator(texts, vocab_size=600, show_progress=False)
    tokenizer.save_model(folder)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = json.loads(Path(folder, "vocab.json").read_text())
    lines = (f"{base64.b64encode(bytes(map(byte_of.get, piece))).decode()} {rank}\n" for piece, rank in ranks.items())
    Path(folder, "ranks").write_text("".join(lines))


def by_tiktoken(path, texts):
    """With the pattern that Transformers holds for Llama 3."""
    ranks = {base64.b64decode(piece): int(rank) for piece, rank in map(str.split, Path(path).read_text().splitlines())}
    encoding = tiktoken.Encoding("ours", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={})
    return encoding.encode_ordinary_batch(texts)
