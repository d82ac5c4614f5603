import json

from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_lite.output.tool_calls import ToolCallReader, join_calls

texts = st.lists(
    st.sampled_from(['"', "\\", "{", "}", "é", "</tool_call>", '{"name": "x", "arguments": '])
).map("".join)
arguments = st.dictionaries(
    texts, st.recursive(texts, lambda inner: st.dictionaries(texts, inner), max_leaves=3), max_size=2
)


@given(st.lists(st.tuples(texts, arguments), min_size=1, max_size=3), st.sets(st.integers(0, 400)))
def test_any_cut_of_the_text_gives_the_same_calls(calls, cuts):
    bodies = [json.dumps({"name": name, "arguments": values}) for name, values in calls]
    text = "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
    reader, cuts = ToolCallReader(), sorted({0, *cuts})
    pieces = [
        piece
        for start, end in zip(cuts, [*cuts[1:], None], strict=True)
        for piece in reader.feed(text[start:end])
    ]
    assert [(call.name, json.loads(call.arguments)) for call in join_calls(pieces)] == calls
    assert len({piece.id for piece in pieces} - {None}) == len(calls)
