"""A fork's adapter with each hook that the second release's manual names."""

from rlconform.backends import Unsupported
from rlconform.backends.verl import VerlAdapter


class MyFork(VerlAdapter):
    renamed = {"compute_value_loss": "compute_value_loss"}  # noqa: RUF012
    overrides = {"trainer.balance_batch": False}  # noqa: RUF012
    stand_ins = ("my judge",)

    def needs_of(self, name):
        return {"algorithm.my_weight": 0.5} if name == "my_estimator" else super().needs_of(name)

    def estimate(self, route, name, available):
        if name == "opo":
            raise Unsupported("from estimate")
        return super().estimate(route, name, available)

    def loss_of(self, name, available):
        if name == "gpg":
            raise Unsupported("from loss_of")
        return super().loss_of(name, available)

    def through_trainer(self, route, keys, batch, lengths):
        if route == "v1":
            raise Unsupported("from through_trainer")
        return super().through_trainer(route, keys, batch, lengths)
