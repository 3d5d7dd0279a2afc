"""A drain's moves: a running request pauses, and leaves with all its KV. If that fails, it runs on here."""

from p2pkv.protocol.control import Move
from p2pkv.protocol.requests import Failure, Left
from p2pkv.scheduling.admission import Admission
from p2pkv.scheduling.job import Job, Phase
from p2pkv.scheduling.plan import Action, CancelKv, OfferKv, SendHandoff, Stretch


class Moves:
    def __init__(self, admission: Admission, actions: list[Action]) -> None:
        self._admission, self._actions = admission, actions

    def job_of(self, attempt: str) -> Job | None:
        """The job that would have this name on the other worker."""
        queues = self._admission.queues
        jobs = (job for phase in (Phase.MOVING, Phase.ENDED) for job in queues[phase])
        return next((job for job in jobs if job.move and job.key == attempt), None)

    def begin(self, order: Move) -> None:
        job = self._admission.jobs.get(order.request)
        if job and job.phase is Phase.RUNNING and not job.decode and len(order.delivered) == job.request.n:
            job.move = order
            self._admission.move(job, Phase.MOVING)
            self.depart(job)
        else:
            self._actions.append(Failure(order.attempt, "the request is not running"))

    def depart(self, job: Job) -> None:
        """Once a paused job's last step is collected, its KV covers every token but the last."""
        if job.phase is not Phase.MOVING or job.steps or job.transferring:
            return
        if any(each.deferred for each in job.sequences):
            return  # the step that takes those samples is its last
        assert job.move
        if any(each.unread or each.computed != each.length - 1 for each in job.sequences):
            return self.stay(job, "the request is still catching up")
        job.transferring = job.lent = True
        stretches = [Stretch(each.blocks, 0, each.computed, each.slot) for each in job.sequences]
        self._actions += OfferKv(job.key, job.move.target, stretches), SendHandoff(job.handoff())

    def call_off(self, attempt: str) -> None:
        if (job := self.job_of(attempt)) and job.phase is Phase.MOVING:
            if job.transferring:
                self._actions.append(CancelKv(attempt))
            else:
                self.stay(job, "cancelled")

    def stay(self, job: Job, why: str) -> None:
        """The proxy hears this before any further token, so it never follows both workers."""
        self._actions.append(Failure(job.key, why))
        job.move = None
        self._admission.move(job, Phase.RUNNING)

    def leave(self, job: Job) -> None:
        self._actions.append(Left(job.request.id, job.key))
        self._admission.move(job, Phase.ENDED)
        self._admission.settle(job)

    def arrive(self, job: Job, lengths: list[int]) -> str | None:
        """On the other worker: accept the offer, or say why not."""
        prompt = len(job.request.prompt)
        possible = all(prompt <= length < prompt + job.request.max_tokens - 1 for length in lengths)
        if not (possible and 0 < len(lengths) <= job.width):
            return "the offer is not for the request that was reserved"
        return None if self._admission.admit_move(job, lengths) else "there is no room for the request"
