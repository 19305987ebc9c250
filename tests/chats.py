"""Chats for the tests, and a way to see what is trained."""

import itertools
import json
from pathlib import Path

from helpers import last_wins, read_rows
from maxdata import load_config

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.content == 'forbidden' %}{{ raise_exception('not this word') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if m.role == 'assistant' else ';' }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def turns(*contents, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat_settings(files, *overrides):
    Path("chat.jinja").write_text(TEMPLATE)
    defaults = "use_sft=true sft_train_on_completion_only=true chat_template_path=chat.jinja tokenizer_path=bytes"
    plain = "num_epoch=1 packing=false enable_data_shuffling=false max_target_length=256"
    settings = last_wins([f"grain_train_files={files}", *defaults.split(), *plain.split(), *overrides])
    # Keys without effect are refused.
    has_template = any(setting.startswith("chat_template=") for setting in settings)
    has_no_chats = {"use_sft=false", "use_sft=False", "tokenize_train_data=false"} & set(settings)
    unused = ("chat_template_path=",) * has_template + ("sft_",) * bool(has_no_chats)
    return [setting for setting in settings if not setting.startswith(unused)]


def chat_config(files, *overrides):
    return load_config("base.yml", *chat_settings(files, *overrides))


def spelled(ids):
    return b"".join({256: b"^", 257: b"$"}.get(id) or bytes([id]) for id in ids).decode()


def pieces_of(rows):
    """Each row's pieces as text: BOS is ^, EOS is $, and trained targets are in angle brackets."""
    fields = (rows[name] for name in ("inputs", "targets", "inputs_segmentation", "targets_segmentation"))
    shown = []
    for inputs, targets, segments, trained in zip(*fields, strict=True):
        shown.append([])
        for segment in range(1, max(segments) + 1):
            own = [at for at, number in enumerate(segments) if number == segment]
            assert [inputs[at] for at in own[1:]] == [targets[at] for at in own[:-1]]
            assert {trained[at] for at in own} <= {0, segment}
            text = spelled([inputs[own[0]]])
            for is_trained, run in itertools.groupby(own, lambda at: trained[at] > 0):  # noqa: B023
                text += ("<{}>" if is_trained else "{}").format(spelled(targets[at] for at in run))
            shown[-1].append(text)
    return shown


def read_chats(files, *overrides):
    return [piece for row in pieces_of(read_rows(chat_config(files, *overrides))) for piece in row]
