"""The step loop's body, the same in the server's engine process and under `LLM`."""

import logging
import time
from collections.abc import Callable

from fastdeploy_lite.engine.sched.resource_manager_v1 import ResourceManagerV1
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.guided_decoding.compiler import Compilation, GrammarCompiler
from fastdeploy_lite.model_executor.guided_decoding.guide import Guide
from fastdeploy_lite.model_executor.guided_decoding.guides import Guides
from fastdeploy_lite.model_executor.guided_decoding.token_masks import TokenMasks
from fastdeploy_lite.model_executor.pre_and_post_process import LOWEST_LOGPROB
from fastdeploy_lite.request import EngineLimits, EngineStats, Request, TokenOutput
from fastdeploy_lite.sequence import Chunk
from fastdeploy_lite.spec_decode.speculator import Speculator
from fastdeploy_lite.splitwise.lessor import Lessor
from fastdeploy_lite.splitwise.puller import Puller
from fastdeploy_lite.step import StepResult
from fastdeploy_lite.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

WAIT_SECONDS = 0.001

Grammars = list[Compilation | None]


class Engine:
    def __init__(self, runner: ModelRunner, host: str = "127.0.0.1") -> None:
        """A prefill node serves its blocks on `host`."""
        self._runner = runner
        config = runner.config
        self._compiler = GrammarCompiler(config.grammar_timeout)
        self._token_masks = TokenMasks(runner.vocabulary)
        stores = runner.cache.blocks, runner.cache.snapshots
        self._lessor = Lessor(*stores, config, host) if config.splitwise_role == "prefill" else None
        self._puller = Puller(*stores) if config.splitwise_role == "decode" else None
        self._guides = Guides()
        self._speculator = Speculator(runner, self._guides) if config.speculates else None
        self.resource_manager = self._new_manager()
        self.limits = EngineLimits(
            runner.max_model_len,
            config.max_num_batched_tokens,
            self._warm_up(),
            0 if self._lessor is None else self._lessor.port,
            config.max_num_seqs,
            runner.cache.size.blocks,
        )
        logger.info(
            "The cache holds up to %s tokens; max_model_len is %s",
            f"{runner.cache.size.blocks * config.block_size:,}",
            f"{runner.max_model_len:,}",
        )

    @property
    def busy(self) -> bool:
        return bool(self.resource_manager.running or self.resource_manager.waiting)

    def reset(self) -> None:
        """Forgets every request and prefix: an interrupted step leaves blocks published but unwritten."""
        self._compiler.abandon_all()
        for request_id in [*self.resource_manager.running, *self.resource_manager.waiting]:
            self._forget(request_id)
        self.resource_manager = self._new_manager()

    def prepare(self, request: Request) -> Grammars:
        """Starts compiling the request's grammars. `add` waits for any that are not done."""
        return [
            self._compiler.compile(each) if each else None
            for each in (request.answer_format, request.tool_calls)
        ]

    def add(self, request: Request, prepared: Grammars | None = None) -> None:
        """Raises RequestError if a grammar is refused."""
        answer, calls = (each.future.result() if each else None for each in prepared or self.prepare(request))
        if answer or calls:
            self._guides[request.id] = Guide(request, self._token_masks, answer, calls)
        self.resource_manager.add(request)

    def abort(self, request_id: int) -> None:
        self.resource_manager.remove(request_id)
        self._forget(request_id)

    def answer_now(self, request_id: int) -> None:
        """Ends the request's thinking at its next step. Harmless if it is not here."""
        manager = self.resource_manager
        if sequence := manager.running.get(request_id) or manager.waiting.get(request_id):
            sequence.answer_now = True

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[TokenOutput]:
        """`meanwhile` runs while a GPU computes, and may add and abort requests."""
        if not self.resource_manager.is_unchanged:
            self._runner.drop_next()
        if chunks := self.resource_manager.schedule():
            result = self._compute(chunks, meanwhile)
        else:
            result = StepResult([], {})
            meanwhile()
            if self.busy:  # every request is waiting for its grammar, a transfer or a lease's end
                time.sleep(WAIT_SECONDS)
        outputs = self.resource_manager.commit(result)
        for output in outputs:
            if output.finish:
                self._forget(output.request_id)
        return outputs

    def stats(self) -> EngineStats:
        stats, loader = self.resource_manager.stats(), self._runner.weights.draft_loader
        stats.draft_ready = not (loader and loader.is_alive())
        return stats

    def _compute(self, chunks: list[Chunk], meanwhile: Callable[[], None]) -> StepResult:
        manager, runner, guides = self.resource_manager, self._runner, self._guides
        if self._speculator:
            chunks = self._speculator.extend(chunks, None if runner.is_ahead else manager.lend)
        is_quiet = not self._speculator or self._speculator.is_quiet
        repeats = runner.can_run_ahead and is_quiet and manager.look_ahead(chunks)
        plan = manager.plan(chunks, guides.mask_of, time.monotonic())
        started = time.perf_counter()
        runner.forward(plan)
        runner.sample()
        meanwhile()
        if repeats and manager.is_unchanged:
            runner.prepare_next()
        request_ids = (chunk.sequence.request.id for chunk in chunks)
        put_off = guides.settle(zip(request_ids, plan.spans, strict=True), runner.resample) if guides else []
        result = runner.finish(put_off)
        manager.pace.record(sum(len(span.tokens) for span in plan.spans), time.perf_counter() - started)
        outputs = guides.follow(result.outputs)
        if self._speculator:
            self._speculator.observe(outputs)
        return StepResult(outputs, result.prompt_scores)

    def _new_manager(self) -> ResourceManagerV1:
        config, size = self._runner.config, self._runner.cache.size
        return ResourceManagerV1(
            config, size.blocks, self._lessor, self._puller, self._guides.sits_out, size.snapshots
        )

    def _forget(self, request_id: int) -> None:
        self._guides.pop(request_id, None)
        if self._speculator:
            self._speculator.forget(request_id)

    def _warm_up(self) -> float:
        started = time.perf_counter()
        self.add(Request(id=-1, prompt=[0], max_tokens=1, logprobs=0))
        (output,) = self.step()
        if not output.scores or output.scores.logprob == LOWEST_LOGPROB:
            raise StartupError("The checkpoint is broken: its weights give logits that are not numbers.")
        return time.perf_counter() - started
