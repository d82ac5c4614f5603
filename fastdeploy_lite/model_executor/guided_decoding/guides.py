"""The guides of all the constrained requests, and their part in a step."""

import time
from collections.abc import Callable, Iterable

from fastdeploy_lite.model_executor.guided_decoding.guide import Guide
from fastdeploy_lite.request import TokenOutput
from fastdeploy_lite.step import Mask, Span

Resample = Callable[[dict[int, bytes]], list[int]]  # takes masks by pick, and returns every pick's sample


class Guides(dict[int, Guide]):
    """By request."""

    def sits_out(self, request_id: int) -> bool:
        return request_id in self and not self[request_id].is_ready

    def mask_of(self, request_id: int) -> Mask:
        return self[request_id].mask if request_id in self else None

    def settle(self, spans: Iterable[tuple[int, Span]], resample: Resample) -> list[int]:
        """Has picks sampled again until their grammars allow them. Takes each span with its request's id,
        and returns the picks that must wait, since their grammars are out of time."""
        unsettled: dict[Guide, slice] = {}
        end = 0
        for request_id, span in spans:
            end += span.picks
            if span.mask and span.picks and request_id in self:
                unsettled[self[request_id]] = slice(end - span.picks, end)
        put_off, tokens = [], resample({}) if unsettled else []
        while unsettled:
            judged, unsettled, narrowed = unsettled, {}, {}
            for guide, own in judged.items():
                if not (objection := guide.judge(tokens[own])):
                    continue
                if objection.mask is None:
                    put_off.append(own.start + objection.pick)
                else:
                    narrowed[own.start + objection.pick], unsettled[guide] = objection.mask, own
            if narrowed:
                started = time.perf_counter()
                tokens = resample(narrowed)
                share = (time.perf_counter() - started) / len(narrowed)
                for guide in unsettled:
                    guide.charge(share)
        return put_off

    def follow(self, outputs: list[TokenOutput]) -> list[TokenOutput]:
        """Returns the outputs, without any after the one at which a grammar has ended a reply."""
        kept: list[TokenOutput] = []
        for output in outputs if self else ():
            if not (kept and kept[-1].finish and kept[-1].request_id == output.request_id):
                kept.append(output)
                if guide := self.get(output.request_id):
                    guide.follow(output)
        return kept if self else outputs
