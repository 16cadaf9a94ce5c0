"""For a stack that does what OUTCOMES in its `tiny/__init__.py` says, for the rules of `scripted_rules.py`."""

from rlconform.backends import Adapter, Unsupported


class Scripted(Adapter):
    package = "tiny"

    def act(self, name):
        import tiny

        if tiny.OUTCOMES[name] == "unsupported":
            raise Unsupported("the stack has no such feature")
        if tiny.OUTCOMES[name] == "error":
            raise RuntimeError("the adapter broke")
        return tiny.act(tiny.OUTCOMES[name])
