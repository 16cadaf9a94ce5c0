"""Generated jobs: how one is named, what it can be made of, and its verdict. `engine.sweeping` chooses them."""
