"""What holds of any record, in a file for each stage of a job. A law knows no backend."""

# From a row's text to its metrics. Of the laws that a job breaks, that of the earliest stage is named.
STAGES = ("prompts", "samples", "policies", "scores", "advantages", "update", "metrics")
