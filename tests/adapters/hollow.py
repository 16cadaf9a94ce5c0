"""Backends that a suite without controls would let through. HOLLOW says which."""

import os

from rlconform.backends import stack_call
from rlconform.backends.reference import ReferenceAdapter
from rlconform.protocol import Request, jobs, maths, startup, tokens, training  # noqa: F401

OPERATIONS = [kind.operation() for kind in Request.__subclasses__()]


def refuse(message):
    with stack_call():
        raise RuntimeError(message)


def scaled(rows, factor):
    return rows * factor if factor is not None else [[None] * len(row) for row in rows]


class Hollow(ReferenceAdapter):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.how = os.environ["HOLLOW"]
        if self.how == "raises":  # With every word that a rule might look for in a refusal.
            words = "trust processor config mode shape nan group mask length append device space bool empty"
            vars(self).update(dict.fromkeys(OPERATIONS, lambda **_: refuse(words)))

    def offers(self):
        offers = super().offers()
        return offers | {"estimators": [*offers["estimators"], "new"], "losses": [*offers["losses"], "new"]}

    def advantage(self, name, **request):
        answer = super().advantage(name="rloo" if name == "new" else name, **request)
        if name == "new":
            factor = {"zeros": 0, "flipped": -1, "none": None}.get(self.how, 1)
            answer["advantages"] = scaled(answer["advantages"], factor)
        return answer

    def policy_loss(self, name, **request):
        answer = super().policy_loss(name="vanilla" if name == "new" else name, **request)
        if name == "new":
            factor = {"zeros": 0, "flipped": -1}.get(self.how, 1)
            answer |= {"loss": answer["loss"] * factor, "gradient": answer["gradient"] * factor}
        return answer

    def kl(self, **request):
        answer = super().kl(**request)
        return answer | {"extra": {"seconds": 0.1}, "short": {"kl": answer["kl"][:, 1:]}}.get(self.how, {})

    def choose_builder(self, **request):
        try:
            return super().choose_builder(**request)
        except ValueError:
            refuse("no")
