"""Everything about a model but its weights: what the front needs, and what it tells the engine."""

import logging
from typing import Any

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.input.chat_template import ChatTemplate
from fastdeploy_lite.input.edited_files import without_byte_order_marks
from fastdeploy_lite.input.images import tiler_for
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.model_executor.checkpoint_json import read_generation_config, read_json
from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.reasoning.markers import probe_markers
from fastdeploy_lite.request import MAX_HIDDEN_RUNS, MAX_MARKER_TOKENS, Vocabulary
from fastdeploy_lite.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

MODEL_DEFAULTS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}


class ServedModel:
    def __init__(self, config: Config) -> None:
        self.folder = locate_model(config.model, config.revision)
        model = read_model_config(self.folder)
        with startup_step(f"Cannot read {self.folder}"), without_byte_order_marks(self.folder) as readable:
            self.tokenizer = Tokenizer(readable, model.vocab_size)
            self.tiler = tiler_for(model.vision, config, self.tokenizer, readable) if model.vision else None
        template, of_processor = config.chat_template, self.folder / "chat_template.json"
        if template is None and of_processor.exists():
            template = read_json(of_processor).get("chat_template")
        self.template = ChatTemplate(
            self.tokenizer,
            template,
            reads_images=self.tiler is not None,
            reasoning_parser=config.reasoning_parser,
            call_parser=config.tool_call_parser,
        )
        # Not every checkpoint lists it as an end of text, and a model that may not write it cannot stop.
        self._turn_end = self.tokenizer.first_control_id(self.template.after_an_answer())

        path = self.folder / "generation_config.json"
        generation = read_generation_config(self.folder)
        with startup_step(f"{path} is not usable"):
            defaults = SamplingParams(**{name: generation.get(name) for name in MODEL_DEFAULTS})
            eos_ids = self._eos_ids(generation.get("eos_token_id", []))
        self.sampling_defaults: dict[str, Any] = defaults.model_dump(
            include=MODEL_DEFAULTS, exclude_none=True
        )
        markers = probe_markers(
            self.tokenizer.token_id,
            self.tokenizer.line_breaks,
            self.template.format,
            config.reasoning_parser,
            self.template.empty_block,
        )
        if markers and markers.answer_end_id is not None:
            eos_ids = self._eos_ids([*eos_ids, markers.answer_end_id])
        form = self.template.format
        call_ids = {
            text: token for text in form.calls.markers if (token := self.tokenizer.token_id(text)) is not None
        }
        # If not, it can be made to call, but would never choose to.
        self.knows_calls = bool(
            config.tool_call_parser or form.signs or call_ids or form.calls.opener in self.template.source
        )
        if self.knows_calls:
            logger.info("Tool calls are in the %s format", form.call_parsers[0])
        own: set[int | None] = {*eos_ids, *call_ids.values()}
        if markers:
            own.update(markers.closer, markers.answer_opener, [markers.think_start_id])
        self.vocabulary = Vocabulary(
            self.tokenizer.shown_bytes,
            eos_ids,
            markers,
            form.calls,
            call_ids,
            self._hidden_runs(own),
        )

    def _hidden_runs(self, own: set[int | None]) -> tuple[tuple[int, int], ...]:
        """Of the tokens that show no text, but for the reply format's `own`."""
        shown = self.tokenizer.shown_bytes
        hidden = {token for token, text in enumerate(shown) if not text and token not in own}
        firsts, lasts = (sorted(token for token in hidden if token + step not in hidden) for step in (-1, 1))
        if len(firsts) > MAX_HIDDEN_RUNS:
            raise StartupError(
                f"The special tokens' ids are in {len(firsts):,} runs; the limit is {MAX_HIDDEN_RUNS:,}."
            )
        return tuple(zip(firsts, lasts, strict=True))

    def _eos_ids(self, configured: int | list[int]) -> tuple[int, ...]:
        listed = [configured] if isinstance(configured, int) else configured
        found = {*listed, self.tokenizer.pretrained.eos_token_id, self._turn_end}
        ids = sorted(token for token in found if token is not None)
        self.tokenizer.check_ids(ids, "eos_token_id")
        if len(ids) > MAX_MARKER_TOKENS:
            raise StartupError(f"The model has {len(ids)} end-of-text ids; the limit is {MAX_MARKER_TOKENS}.")
        return tuple(ids)
