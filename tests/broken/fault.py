class Fault:
    """`edits` are a file of the stack, a text in it and its replacement, and so on. `cases` narrows the search.

    `explained` is the explanation that it must get. Without that, it must get none. `own` is for `--own`.
    """

    def __init__(self, rule, what, *edits, cases="", raises=False, device="cpu", explained="unexplained", own=()):
        self.rule, self.what, self.cases, self.raises, self.device = rule, what, cases, raises, device
        self.edits, self.explained = list(zip(edits[::3], edits[1::3], edits[2::3], strict=True)), explained
        self.own = own
