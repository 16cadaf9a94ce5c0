"""The adapter of verl 0.7.1 and later, and of their forks. It finds what a release has by trying."""

from rlconform.backends.verl.maths import VerlMaths
from rlconform.backends.verl.tokens import Tokens


class VerlAdapter(Tokens, VerlMaths):
    name, package = "verl", "verl"
    stand_ins = ("Ray actors run in the worker's own process", "TransferQueue is not started")
