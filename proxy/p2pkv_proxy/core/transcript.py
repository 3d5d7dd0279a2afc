"""What the client of one request has been given. Outputs come from several workers, and some repeat."""

from msgspec import structs

from p2pkv.protocol.requests import ChoiceState, FinishReason, Output, Request


class OutOfPlace(Exception):
    """An output that no sound worker sends: reports are numbered, and a worker repeats what we may lack."""


class Transcript:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._tokens: list[list[int]] = [[] for _ in range(request.n)]
        self._ends: list[FinishReason | None] = [None] * request.n
        self._held: list[Output] = []
        self._started = False

    def lengths(self) -> list[int]:
        return list(map(len, self._tokens))

    def add(self, output: Output) -> list[Output]:
        """What is new for the client.

        Samples' first tokens are given together, and so are final beams. Whenever a worker dies, every
        choice then has tokens to resume from, or none has.
        """
        if output.tokens and not self._tokens[0]:
            self._held.append(output)
            if not (output.last or (output.choice == self._request.n - 1 and not self._request.beams)):
                return []
            held, self._held = self._held, []
            return [fresh for each in held if (fresh := self._fresh(each))]
        return [fresh] if (fresh := self._fresh(output)) else []

    def resume(self) -> tuple[Request, list[ChoiceState] | None]:
        """The request for another attempt, and where it takes up."""
        self._held = []
        unscored = self._request.score_prompt and not self._started
        states = [
            ChoiceState(tokens[:], delivered=len(tokens), finish_reason=end)
            for tokens, end in zip(self._tokens, self._ends, strict=True)
        ]
        # A choice that an attempt in a smaller pool has cut short sets the length for the others.
        lengths = (len(state.tokens) for state in states if state.finish_reason == "length")
        max_tokens = min(lengths, default=self._request.max_tokens)
        request = structs.replace(self._request, score_prompt=unscored, max_tokens=max_tokens)
        return request, states if self._tokens[0] else None

    def _fresh(self, output: Output) -> Output | None:
        if output.choice >= self._request.n or output.position > len(self._tokens[output.choice]):
            raise OutOfPlace(f"choice {output.choice} has no position {output.position}")
        tokens = self._tokens[output.choice]
        repeated = len(tokens) - output.position
        if repeated >= len(output.tokens) and self._started:
            return None
        if repeated:
            rest = {"tokens": output.tokens[repeated:], "logprobs": (output.logprobs or [])[repeated:]}
            output = structs.replace(output, position=len(tokens), **rest)
        tokens += output.tokens
        self._ends[output.choice], self._started = output.finish_reason, True
        return output
