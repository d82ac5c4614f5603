"""Log-probabilities in a tenth of the memory that they take as objects."""

from array import array
from collections.abc import Iterable, Iterator

from fastdeploy_lite.request import Scores


class PackedScores:
    """The kernels' values are 32-bit floats, so nothing is lost."""

    def __init__(self, scores: Iterable[Scores] = ()) -> None:
        self._chosen, self._counts = array("f"), array("B")
        self._top_ids, self._top_logprobs = array("i"), array("f")
        self.extend(scores)

    def extend(self, scores: Iterable[Scores]) -> None:
        if isinstance(scores, PackedScores):
            for name, values in vars(scores).items():
                getattr(self, name).extend(values)
            return
        for each in scores:
            self._chosen.append(each.logprob)
            self._counts.append(len(each.top_ids))
            self._top_ids.extend(each.top_ids)
            self._top_logprobs.extend(each.top_logprobs)

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[Scores]:
        end = 0
        for logprob, count in zip(self._chosen, self._counts, strict=True):
            top, end = slice(end, end + count), end + count
            yield Scores(logprob, self._top_ids[top].tolist(), self._top_logprobs[top].tolist())
