"""The composition laws, checked on stacks of wrappers, boundaries and features.

`tables` lists the parts, `harness` runs a stack and collects its outcome, and each test module covers one
law. To cover a new model wrapper or operator, add one line to `WRAPPERS` or `OPERATORS` in `tables`.
"""
