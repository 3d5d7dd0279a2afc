"""The tokens that one request's client has been given."""

from msgspec import structs

from p2pkv.protocol.requests import ChoiceState, FinishReason, Output, Request


class OutputOutOfPlace(Exception):
    """An output leaves a gap, or names a choice that does not exist. Only a faulty worker sends one."""


class Transcript:
    """Owns the delivered tokens of each choice. Only the event loop calls it.

    Outputs come from several workers, and a worker that takes a request over repeats the tokens that we
    may lack. The transcript drops those repeats.

    Either every choice has tokens or none has, so that a failover can resume all of them or start over.
    For that, the samples' first tokens are held until all have come, and so are the final beams.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._tokens: list[list[int]] = [[] for _ in range(request.n)]
        self._finish_reasons: list[FinishReason | None] = [None] * request.n
        self._held: list[Output] = []
        self._has_delivered = False  # the first output counts even without tokens, for its other fields

    def lengths(self) -> list[int]:
        return [len(tokens) for tokens in self._tokens]

    def first_choice(self) -> list[int]:
        return self._tokens[0][:]

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self._request.score_prompt and not self._has_delivered

    def add(self, output: Output) -> list[Output]:
        """Returns the outputs to deliver now."""
        if output.tokens and not self._tokens[0]:
            return self._add_first_tokens(output)
        new_part = self._append(output)
        return [new_part] if new_part else []

    def resume(self) -> tuple[Request, list[ChoiceState] | None]:
        """Prepare for a new attempt. Returns its request, and the choices to continue if there are any."""
        self._held = []
        choices = [
            ChoiceState(tokens[:], delivered=len(tokens), finish_reason=finish_reason)
            for tokens, finish_reason in zip(self._tokens, self._finish_reasons, strict=True)
        ]
        # If an attempt in a smaller pool has cut one choice short, the others end at the same length.
        final_lengths = [len(choice.tokens) for choice in choices if choice.finish_reason == "length"]
        request = structs.replace(
            self._request,
            score_prompt=self.lacks_prompt_logprobs,
            max_tokens=min(final_lengths, default=self._request.max_tokens),
        )
        if not self._tokens[0]:
            return request, None
        return request, choices

    def _add_first_tokens(self, output: Output) -> list[Output]:
        self._held.append(output)
        is_last_sample = not self._request.beams and output.choice == self._request.n - 1
        if not (is_last_sample or output.last):
            return []
        held = self._held
        self._held = []
        new_parts = [self._append(each) for each in held]
        return [part for part in new_parts if part]

    def _append(self, output: Output) -> Output | None:
        """Returns the part of the output that is new, if any is."""
        if output.choice >= self._request.n or output.position > len(self._tokens[output.choice]):
            raise OutputOutOfPlace(f"choice {output.choice} has no position {output.position}")
        tokens = self._tokens[output.choice]
        num_repeated = len(tokens) - output.position
        if num_repeated >= len(output.tokens) and self._has_delivered:
            return None
        if num_repeated:
            output = structs.replace(
                output,
                position=len(tokens),
                tokens=output.tokens[num_repeated:],
                logprobs=(output.logprobs or [])[num_repeated:],
            )
        tokens += output.tokens
        self._finish_reasons[output.choice] = output.finish_reason
        self._has_delivered = True
        return output
