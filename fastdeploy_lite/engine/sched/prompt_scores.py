"""The log-probabilities of prompts' own tokens. A prompt's choices share them, so it is scored once."""

from fastdeploy_lite.request import Request, Scores


class PromptScores(dict[int, list[Scores]]):
    """By request, for those that ask."""

    def add(self, request: Request) -> None:
        if request.prompt_logprobs is not None:
            self[request.id] = self.get(request.id - 1, []) if request.choice else []

    def missing(self, request: Request) -> range:
        """The positions whose logits are still wanted."""
        scores = self.get(request.id)
        return range(0) if scores is None else range(len(scores), len(request.prompt) - 1)

    def are_shared(self, one: Request, other: Request) -> bool:
        return self.get(one.id) is self.get(other.id)
