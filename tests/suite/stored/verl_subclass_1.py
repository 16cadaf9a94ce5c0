"""A fork's adapter, written for protocol 1 and the first release."""

from rlconform.backends import Unsupported, stack_call
from rlconform.backends.verl import VerlAdapter
from rlconform.backends.watch import Watch  # noqa: F401
from rlconform.oracles.loading import observe  # noqa: F401


class MyFork(VerlAdapter):
    name = "my-fork"

    def offers(self):
        offers = super().offers()
        return {**offers, "estimators": [name for name in offers["estimators"] if name != "gdpo"]}

    def kl(self, name, log_probs, ref_log_probs):
        if name == "full":
            raise Unsupported("there is no such KL")
        return super().kl(name, log_probs, ref_log_probs)

    def policy_loss(self, name, mode, **others):
        with stack_call():
            return super().policy_loss(name=name, mode=mode, **others)
