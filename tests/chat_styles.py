"""Chat templates written for the tests, in the manner of well-known families."""

CHATML = """\
{% for turn in messages %}
{% if loop.first and turn.role != 'system' %}<|im_start|>system
Be kind.<|im_end|>
{% endif %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

LLAMA3 = """\
{% macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token }}
{%- for turn in messages %}
  {{- header(turn.role) }}
  {%- if turn.tool_calls %}{{ turn.tool_calls[0].function | tojson }}<|eom_id|>
  {%- else %}{{ turn.content | trim }}<|eot_id|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

LLAMA2 = """\
{%- set system = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if messages[0].role == 'system' else '' %}
{%- for turn in messages[1 if system else 0:] %}
  {%- if (turn.role == 'user') == (loop.index is even) %}{{ raise_exception('Take turns.') }}{% endif %}
  {%- if turn.role == 'user' %}
    {{- bos_token ~ '[INST] ' ~ ((system if loop.first else '') ~ turn.content).strip() ~ ' [/INST]' }}
    {%- continue %}
  {%- endif %}
  {{- ' ' ~ turn.content.strip() ~ ' ' ~ eos_token }}
{%- endfor %}"""

MISTRAL = "{{ bos_token }}" + LLAMA2.replace("bos_token ~ '[", "' [").replace(".strip() ~ ' ' ~ eos", " ~ eos")

QWEN3 = """\
{%- set seen = namespace(question=0) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson(indent=1) ~ '<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
  {{- '<|im_start|>' ~ turn.role ~ '\n' }}
  {%- if turn.role == 'assistant' %}
    {%- set thought, end, answer = turn.content.rpartition('</think>') %}
    {%- set thought = turn.reasoning_content or thought.replace('<think>', '').strip('\n') %}
    {%- if loop.index > seen.question and (loop.last or thought) %}
      {{- '<think>\n' ~ thought ~ '\n</think>\n\n' }}
    {%- endif %}
    {%- generation %}{{ answer.lstrip('\n') if end else answer }}{% endgeneration %}
    {%- for call in turn.tool_calls %}{{ '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}{% endfor %}
  {%- else %}{{ turn.content }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

BY_INDEX = """\
{%- for n in range(messages | length) %}
  {{- messages[n].role ~ ':\n' ~ messages[n].content | trim ~ eos_token ~ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"""

NO_TOKENS = "{% for turn in messages %}## {{ turn.role }}\n\n{{ turn.content | trim }}\n\n{% endfor %}"
