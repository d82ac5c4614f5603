from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_lite.output.stop_strings import StopStrings


@given(
    st.lists(st.text("ab.", max_size=4)),
    st.lists(st.text("ab.", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_any_cut_of_the_text_stops_at_the_first_completed_match(pieces, stops, include):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(lengths)]
            break
    finder, shown = StopStrings(stops, include=include), ""
    for piece in pieces:
        shown += finder.feed(piece)
        if finder.matched:
            break
    assert shown + finder.flush() == expected
