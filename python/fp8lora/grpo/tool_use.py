"""A batch of rollouts with tools or environments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fp8lora.data.chat.messages import read_variables
from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import Row, RowWarnings
from fp8lora.episodes.episode import Episode, Rules
from fp8lora.episodes.format import ToolFormat
from fp8lora.episodes.play import play
from fp8lora.episodes.toolbox import Toolbox
from fp8lora.grpo.batch import Batch
from fp8lora.grpo.config import GRPOConfig
from fp8lora.guards.terminal import printable
from fp8lora.rollout.protocol import Rollout, Sampling, checked_completions


class ToolUse:
    def __init__(
        self, encoder: Encoder, args: GRPOConfig, tools: Sequence[Any] | None, factory: Any
    ) -> None:
        if encoder.tokenizer is None:
            raise ValueError("tools and environments need a tokenizer, and prompts of messages")
        self._encoder, self._warn = encoder, RowWarnings()
        self.toolbox = Toolbox(tools, factory, is_threaded=args.parallel_tools)
        self._rules = None
        if schemas := self.toolbox.schemas:
            limits = args.max_tool_calling_iterations, args.max_tool_result_length
            self._rules = Rules(ToolFormat(encoder, schemas), *limits, args.tool_timeout)

    def prompt(self, row: Row) -> list[int]:
        shown = self.toolbox.shown(row)
        if row.get("tools") and shown["tools"] is not row["tools"]:
            self._warn(row, "the model is shown the tools that it can call, not the row's 'tools'")
        return self._encoder.prompt(shown)

    def sample(
        self, rollout: Rollout, rows: list[Row], sampling: Sampling, seed: int, longest: int
    ) -> Batch:
        """One rollout for each row. A prompt and its completion have `longest` tokens at most."""
        seats = self.toolbox.seats(rows)
        # One after another, so that environments that draw from a global generator repeat.
        shown = [self.toolbox.reset(seat, row) for seat, row in zip(seats, rows, strict=True)]
        prompts = [self._encoder.prompt(row) for row in shown]
        budgets = [
            self._budget(row, len(ids), sampling.max_new_tokens, longest)
            for row, ids in zip(rows, prompts, strict=True)
        ]
        episodes = []
        if self._rules is None:
            sampling = replace(sampling, max_new_tokens=min(budgets))
            completions = checked_completions(rollout, prompts, 1, sampling, seed)
        else:
            variables = [read_variables(row, self._warn) for row in shown]
            starts = zip(seats, prompts, budgets, variables, strict=True)
            episodes = [Episode(self._rules, *start) for start in starts]
            play(rollout, episodes, sampling, seed)
            completions = [episode.completion for episode in episodes]
            self._warn_of_failures(rows, episodes)
        pairs = zip(rows, shown, strict=True)
        rows = [Row(row | {"prompt": seen["prompt"]}, row.origin) for row, seen in pairs]
        environments = self.toolbox.environments
        return Batch(rows, prompts, completions, episodes=episodes, environments=environments)

    def _budget(self, row: Row, prompt: int, wanted: int, longest: int) -> int:
        if prompt + wanted <= longest:
            return wanted
        problem = (
            f"with what reset returned, the prompt has {prompt} tokens, and the sampler has room "
            f"for {longest} in all. max_prompt_length adds room, up to the model's context"
        )
        if prompt >= longest:
            raise row.error(problem)
        self._warn(row, f"completions stop early: {problem}", kind="room")
        return longest - prompt

    def _warn_of_failures(self, rows: list[Row], episodes: list[Episode]) -> None:
        """These may be faults of the tool's, which a metric alone would leave unexplained."""
        for row, episode in zip(rows, episodes, strict=True):
            for call, text, failure in episode.results:
                if failure in ("raised", "timed_out", "too_long"):
                    problem = f"the tool {call.name} failed ({failure}), and the model was told: "
                    shown = text if len(text) < 200 else f"...{text[-200:]}"
                    self._warn(row, problem + printable(shown), kind=(call.name, failure))
