"""Templates with the traits of published ones. SmolLM's own come with the models."""

import re

# Opens a block whatever it is asked, wraps past answers, and reads past thinking from `thoughts`.
THINKING_ERNIE = """\
{%- if tools %}{{ 'tools: ' + tools | tojson + '\\n' }}{% endif %}
{%- for m in messages %}{{ m.role + ': ' }}
{%- if m.role == 'assistant' %}
{%- if m.thoughts or loop.last %}{{ '<think>\\n' + m.thoughts | default('') + '\\n</think>\\n' }}{% endif %}
{%- if m.content %}{{ '<response>\\n' + m.content.split('</think>')[-1] + '\\n</response>\\n' }}{% endif %}
{%- for call in m.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}{{ '<|im_end|>\\n' }}
{%- endfor %}{{ 'assistant: <think>\\n' }}"""

# Keeps only the last system message, shows calls only without content, and begins no reply after a result.
DEEPSEEK = """\
{{- (messages | selectattr('role', 'eq', 'system') | list | last | default({})).content }}
{%- for m in messages if m.role != 'system' %}
{%- if m.content is none %}{{ m.tool_calls | tojson }}
{%- else %}{{ '[' + m.role + ']' + m.content.split('</think>')[-1] }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '[assistant]<think>\\n' }}{% endif %}"""

# Takes exactly one call at a time, even from an empty list, and drops the text beside it.
LLAMA_3 = """\
{{- tools | tojson if tools }}
{%- for m in messages %}{{ '[' + m.role + ']' }}
{%- if 'tool_calls' not in m %}{{ m.content }}
{%- elif m.tool_calls | length == 1 %}{{ m.tool_calls[0].function | tojson }}
{%- else %}{{ raise_exception('One call at a time') }}{% endif %}
{%- endfor %}{{ '[assistant]' if add_generation_prompt }}"""

# Loses nothing, and puts a block before a last assistant message.
QWEN_3 = """\
{{- tools | tojson if tools }}
{%- for m in messages %}{{ '[' + m.role + ']' }}
{%- if m.role == 'assistant' and (loop.last or m.reasoning_content) %}
{{- '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}
{%- endif %}{{ m.content }}{{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
{{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}
{%- endif %}"""

# Writes arguments in tags, takes three efforts and one system message, needs a question, and opens the block.
# With `thinks_when_told` it is like the smallest models' template.
QWEN_3_8 = """\
{%- set thinks = enable_thinking | default(not thinks_when_told) %}
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if thinks and effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('Bad effort') }}{% endif %}
{%- if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No query') }}{% endif %}
{{- 'Effort: ' + effort + '\\n' if thinks }}{{ tools | tojson if tools }}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('System first') }}{% endif %}
{{- '<|im_start|>' + m.role + '\\n' + m.content }}
{%- for call in m.tool_calls %}{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
{%- for key, value in call.function.arguments | items %}
{{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
{%- endfor %}{{ '</function>\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n<think>\\n' + ('' if thinks else '\\n</think>\\n\\n') }}
{%- endif %}"""

# Shows calls as bare JSON, and lists the tools in the first message, which it takes for the user's.
LLAMA_3_1 = """\
{%- for m in messages %}
{%- if tools and loop.index0 == (messages[0].role == 'system') | int %}{{ tools | tojson + m.content }}
{%- elif m.role == 'tool' %}{{ '<|start_header_id|>ipython' + m.content }}
{%- else %}{{ '[' + m.role + ']' + m.content }}
{%- for call in m.tool_calls %}
{{- '{"name": "' + call.function.name + '", "parameters": ' + call.function.arguments | tojson + '}' }}
{%- endfor %}{% endif %}
{%- endfor %}{{ '[assistant]' if add_generation_prompt }}"""


def with_deepseek_markers(text):
    """Takes each marker as its words in double brackets."""
    return re.sub(r"\[\[(.+?)]]", lambda words: f"<\uff5c{words[1]}\uff5c>".replace(" ", "\u2581"), text)


# Has the markers of R1's calls, but like DEEPSEEK writes none beside a text, even an empty one.
R1_DISTILL = DEEPSEEK.replace(
    "{{ m.tool_calls | tojson }}", with_deepseek_markers("[[tool calls begin]]```json")
)

# Adds a call's arguments to a string, reads `thinking`, and goes on after a result with no new turn.
DEEPSEEK_V3_1 = with_deepseek_markers("""\
{%- for m in messages %}{{ '[' + m.role + ']' + m.content }}
{%- for call in m.tool_calls %}{{ '[[tool calls begin]]' if loop.first }}
{{- '[[tool call begin]]' + call.function.name + '[[tool sep]]' + call.function.arguments }}
{{- '[[tool call end]]' }}{{ '[[tool calls end]]' if loop.last }}
{%- endfor %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
{{- '[assistant]' + ('<think>' if thinking else '</think>') }}
{%- endif %}""")

# Knows only users and assistants, who must take turns.
STRICT = """\
{%- for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
{{- '[' + m.role + ']' + m.content }}
{%- endfor %}{{ '[assistant]' if add_generation_prompt }}"""
