def compute_score(solution_str, **_):
    return sum(map(str.isdigit, solution_str))
