"""Templates with the traits of published ones. SmolLM's own come with the models."""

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

# Knows only users and assistants, who must take turns.
STRICT = """\
{%- for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
{{- '[' + m.role + ']' + m.content }}
{%- endfor %}{{ '[assistant]' if add_generation_prompt }}"""
