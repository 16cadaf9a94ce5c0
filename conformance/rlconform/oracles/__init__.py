"""Right answers that owe nothing to any stack: formulas in float64, a template's own render, a plain forward pass.

Modules that need torch or transformers run in the backend's interpreter, as operations named `module.function`.
"""
