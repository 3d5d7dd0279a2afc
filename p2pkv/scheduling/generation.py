"""What a request has generated. Outputs for the proxy and handoffs for other workers are made from it."""

from msgspec import structs

from p2pkv.protocol.control import Migrate
from p2pkv.protocol.requests import BeamScores, ChoiceState, Handoff, Output, Request
from p2pkv.scheduling.beams import BeamSearch, which_are_done
from p2pkv.scheduling.choice import Choice


class Generation:
    """Owns a request's samples or its beam search, and its prompt's log-probs. It knows nothing of KV."""

    def __init__(self, params: Request) -> None:
        self.samples: list[Choice] = []  # empty in a beam search
        self.search: BeamSearch | None = None
        self.prompt_logprobs: list[bytes] = []  # from the prompt's second token on
        self.num_cached_tokens = 0
        self.is_finished = False
        self.has_reported = False  # whether this worker has sent the proxy an output
        self._params = params
        self._digest = params.digest()

    def start(self, first: Choice) -> None:
        if self._params.beams:
            self.search = BeamSearch(self._params.beams, first)
        else:
            self.samples = [first, *(first.fork(index) for index in range(1, self._params.n))]

    @property
    def unfinished_choices(self) -> list[Choice]:
        if self.search:
            return self.search.running
        return [choice for choice in self.samples if not choice.finish_reason]

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self._params.score_prompt and len(self.prompt_logprobs) < len(self._params.prompt) - 1

    def add_prompt_logprobs(self, start: int, records: list[bytes]) -> None:
        self.prompt_logprobs[start : start + len(records)] = records

    def append(self, choice: Choice, token: int, logprobs: bytes | None) -> Output:
        """Add a token to one of the samples."""
        choice.append(token, logprobs)
        if choice.finish_reason:
            self.is_finished = all(sample.finish_reason for sample in self.samples)
        return self._output(choice, num_tokens=1, is_last=self.is_finished)

    @staticmethod
    def finish_searches(generations: list["Generation"]) -> None:
        """Mark the beam searches that are done. One call covers a whole batch."""
        searches = [generation.search for generation in generations if generation.search]
        for generation, is_done in zip(generations, which_are_done(searches), strict=True):
            generation.is_finished = is_done

    # Outputs for the proxy.

    def undelivered_outputs(self) -> list[Output]:
        """Everything that the proxy may lack."""
        choices = self.samples
        if self.search:
            if not self.is_finished:
                # A search has no tokens to give before it ends. An empty output says which worker has it.
                return [] if self.has_reported else [self._output(self.search.running[0], num_tokens=0)]
            choices = self.search.finished[: self._params.n]
            for index, beam in enumerate(choices):
                beam.index = index
        outputs = []
        for choice in choices:
            is_last = self.is_finished and choice is choices[-1]
            outputs.append(self._output(choice, len(choice.tokens) - choice.num_delivered, is_last))
        return outputs

    def _output(self, choice: Choice, num_tokens: int, is_last: bool = False) -> Output:
        """An output with a choice's last `num_tokens` tokens."""
        position = len(choice.tokens) - num_tokens
        sends_prompt_logprobs = self._params.score_prompt and not self.has_reported
        self.has_reported = True
        scores = None
        if self.search and choice.finish_reason:
            scores = BeamScores(self.search.beam_score(choice), choice.cumulative_logprob)
        return Output(
            request_id=self._params.id,
            choice=choice.index,
            position=position if num_tokens else 0,
            tokens=choice.tokens[position:],
            logprobs=choice.logprobs[position - choice.num_delivered :] or None,
            finish_reason=choice.finish_reason,
            stop=choice.stop_reason,
            scores=scores,
            cached_tokens=self.num_cached_tokens,
            prompt_logprobs=self.prompt_logprobs if sends_prompt_logprobs else None,
            last=is_last,
        )

    # Handoffs to and from other workers.

    def handoff(self, resume: list[ChoiceState] | None = None) -> Handoff:
        """For the decode worker. After a failover it carries the `resume` tokens, which the client has."""
        states = resume or [sample.to_state() for sample in self.samples]
        return self._handoff(self._params.id, self._digest, states)

    def migration_handoff(self, migration: Migrate) -> Handoff:
        """For a migration's target, where the request has a new id and may have a lower `max_tokens`."""
        params = structs.replace(
            self._params, id=migration.target_request_id, max_tokens=migration.max_tokens
        )
        states = list(map(Choice.to_state, self.samples, migration.delivered))
        return self._handoff(migration.target_request_id, params.digest(), states)

    def _handoff(self, request_id: str, digest: bytes, sample_states: list[ChoiceState]) -> Handoff:
        choices = sample_states
        finished_beams = None
        if self.search:
            choices = [beam.to_state() for beam in self.search.running]
            finished_beams = [beam.to_state() for beam in self.search.finished]
        return Handoff(
            request_id=request_id,
            digest=digest,
            choices=choices,
            cached_tokens=self.num_cached_tokens,
            finished_beams=finished_beams,
            prompt_logprobs=self.prompt_logprobs or None,
        )

    def restore(self, handoff: Handoff, vocab_size: int) -> str | None:
        """Continue from a handoff. Returns a validation error if it does not fit this request.

        The tokens are taken in again, so the code that built the penalties, the grammar's position and the
        finish reasons on the sender also builds them here.
        """
        states = handoff.choices + (handoff.finished_beams or [])
        if error := self._validation_error(handoff, states, vocab_size):
            return error
        empty = self.unfinished_choices[0]
        choices = [empty.replay(index, state) for index, state in enumerate(states)]
        for choice, state in zip(choices, states, strict=True):
            if choice.tokens != state.tokens or choice.finish_reason != state.finish_reason:
                return "the handoff's finish reasons do not follow from its tokens"

        self.num_cached_tokens = handoff.cached_tokens
        self.prompt_logprobs = handoff.prompt_logprobs or []
        if self.search:
            self.search.running = choices[: len(handoff.choices)]
            self.search.finished = choices[len(handoff.choices) :]
            self.finish_searches([self])
        else:
            self.samples = choices
            self.is_finished = not self.unfinished_choices
        return None

    def _validation_error(self, handoff: Handoff, states: list[ChoiceState], vocab_size: int) -> str | None:
        num_choices = len(handoff.choices)
        num_finished_beams = len(handoff.finished_beams or [])
        if self.search:
            counts_fit = 0 < max(num_choices, num_finished_beams) <= self._params.num_seqs
        else:
            counts_fit = num_choices == self._params.num_seqs and not num_finished_beams
        if handoff.digest != self._digest or not counts_fit:
            return "the handoff is not for the request that was reserved"
        if max(max(state.tokens) for state in states) >= vocab_size:
            return "the handoff holds a token beyond the vocabulary"
        for state in states:
            num_undelivered = len(state.tokens) - state.delivered
            num_logprobs = 0 if self._params.logprobs is None else num_undelivered
            delivered_fits = num_undelivered >= 0 and not (self.search and state.delivered)
            if not delivered_fits or len(state.logprobs or ()) != num_logprobs:
                return "the handoff's log-probs do not match its tokens"
        if self.search and any(state.finish_reason for state in handoff.choices):
            return "the handoff has a finished beam among the live ones"
        return None
