"""Gives any model the logits of one that wants to say certain texts, so that the real sampler has a will to bend."""

from batching.runtime.sampling.sampler import Sampler

_END_TOKEN = 2


class Preferences:
    """A model goes on with the first of `replies` that its reply so far fits and that the masks allow. Else it ends."""

    def __init__(self, monkeypatch):
        self.replies = []  # each one's tokens
        self._prompt_lengths = {}  # by row
        sample = Sampler.sample

        def sample_preferred(sampler, plan, *arguments, **options):
            self._write_logits(sampler, plan)
            sample(sampler, plan, *arguments, **options)

        monkeypatch.setattr(Sampler, "sample", sample_preferred)

    def _write_logits(self, sampler, plan):
        self._prompt_lengths |= {admission.row: len(admission.request.prompt) for admission in plan.admissions}
        replies = []
        for work in plan.work:
            tokens = sampler.rows.state.tokens[work.row, self._prompt_lengths[work.row] :].tolist()
            length = max(0, work.start + work.tokens - self._prompt_lengths[work.row])
            replies += [tuple(tokens[: length + drafted]) for drafted in range(len(work.draft) + 1)]
        for logits, reply in zip(sampler.logits, replies, strict=False):
            logits.fill_(0)
            logits[_END_TOKEN] = 40
            for rank, preferred in enumerate(reversed(self.replies), 2):
                if preferred[: len(reply)] == reply:
                    logits[(*preferred, _END_TOKEN)[len(reply)]] = 40 * rank
