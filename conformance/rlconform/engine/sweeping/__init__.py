"""`--tier sweep`: which generated job runs next.

Each choice is tried alone on each trainer and engine. It is also tried in the first job to reach code that reads it.
Those that pass are the factors of a covering array. The order follows what the source promises: changed functions
first, and then those that nothing has run.
"""
