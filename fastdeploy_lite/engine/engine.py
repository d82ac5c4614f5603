"""The step loop's body, the same in the server's engine process and under `LLM`."""

import logging
import time
from collections.abc import Callable

from fastdeploy_lite.engine.sched.resource_manager_v1 import ResourceManagerV1
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.guided_decoding.compiler import Compilation, GrammarCompiler
from fastdeploy_lite.model_executor.guided_decoding.guide import Guide
from fastdeploy_lite.model_executor.guided_decoding.token_masks import TokenMasks
from fastdeploy_lite.model_executor.pre_and_post_process import LOWEST_LOGPROB
from fastdeploy_lite.request import EngineLimits, EngineStats, Request, TokenOutput
from fastdeploy_lite.spec_decode.speculator import Speculator
from fastdeploy_lite.splitwise.lessor import Lessor
from fastdeploy_lite.splitwise.puller import Puller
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
        self._lessor = Lessor(runner, config, host) if config.splitwise_role == "prefill" else None
        self._puller = Puller(runner) if config.splitwise_role == "decode" else None
        self._speculator = Speculator(runner) if config.speculates else None
        self.reset()
        self.limits = EngineLimits(
            runner.max_model_len,
            config.max_num_batched_tokens,
            self._warm_up(),
            0 if self._lessor is None else self._lessor.port,
        )
        logger.info(
            "The cache holds up to %s tokens; max_model_len is %s",
            f"{runner.num_blocks * config.block_size:,}",
            f"{runner.max_model_len:,}",
        )

    @property
    def busy(self) -> bool:
        return bool(self.resource_manager.running or self.resource_manager.waiting)

    def reset(self) -> None:
        """Forgets every request and prefix: an interrupted step leaves blocks published but unwritten."""
        self._compiler.abandon_all()
        self.resource_manager = ResourceManagerV1(
            self._runner.config, self._runner.num_blocks, self._lessor, self._puller
        )

    def prepare(self, request: Request) -> Grammars:
        """Starts compiling the request's grammars. `add` waits for any that are not done."""
        return [
            self._compiler.compile(each) if each else None
            for each in (request.answer_format, request.tool_calls)
        ]

    def add(self, request: Request, prepared: Grammars | None = None) -> None:
        """Raises RequestError if a grammar is refused."""
        answer, calls = (each.future.result() if each else None for each in prepared or self.prepare(request))
        guide = Guide(request, self._token_masks, answer, calls) if answer or calls else None
        self.resource_manager.add(request, guide)

    def abort(self, request_id: int) -> None:
        self.resource_manager.remove(request_id)

    def answer_now(self, request_id: int) -> None:
        """Ends the request's thinking at its next step. Harmless if it is not here."""
        manager = self.resource_manager
        if sequence := manager.running.get(request_id) or manager.waiting.get(request_id):
            sequence.answer_now = True

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[TokenOutput]:
        """`meanwhile` runs while a GPU computes, and may add and abort requests."""
        chunks = self.resource_manager.schedule()
        if not chunks:
            meanwhile()
            if self.busy:
                time.sleep(
                    WAIT_SECONDS
                )  # every request is waiting for its grammar, a transfer or a lease's end
            return self.resource_manager.commit([])
        if self._speculator:
            chunks = self._speculator.extend(chunks, self.resource_manager.lend)
        self._runner.forward(chunks)
        meanwhile()
        outputs = self._runner.sample(chunks)
        if self._speculator:
            self._speculator.observe(outputs)
        return self.resource_manager.commit(outputs)

    def stats(self) -> EngineStats:
        stats = self.resource_manager.stats()
        stats.draft_ready = not self._runner.building_draft
        return stats

    def _warm_up(self) -> float:
        started = time.perf_counter()
        self.add(Request(id=-1, prompt=[0], max_tokens=1, logprobs=0))
        (output,) = self.step()
        if not output.scores or output.scores.logprob == LOWEST_LOGPROB:
            raise StartupError("The checkpoint is broken: its weights give logits that are not numbers.")
        return time.perf_counter() - started
